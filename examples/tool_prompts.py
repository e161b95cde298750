"""Write synthetic prompts of an agent's steps: calling a tool, and turning a tool's output into JSON.

    python examples/tool_prompts.py tools.jsonl other_tools.jsonl

The second file's tools are not in the first, so it shows what a drafter learnt beyond their names.
"""

import json
import random
import sys
from pathlib import Path

Record = dict[str, str | int]

TOOLS = {
    "get_weather": "city date units",
    "book_flight": "origin destination date passengers",
    "send_email": "recipient subject priority",
    "read_file": "path offset limit",
    "create_ticket": "title assignee priority",
    "run_tests": "path timeout branch",
    "search_orders": "customer status limit",
    "restart_service": "service host timeout",
    "add_event": "title date attendee",
    "transfer_money": "sender recipient amount currency",
    "open_pull_request": "branch title reviewer",
    "query_logs": "service level since limit",
    "reserve_table": "guest city date seats",
    "update_user": "user_id email role",
    "download_page": "url timeout retries",
    "scale_deployment": "service replicas region",
    "track_parcel": "parcel_id destination status",
    "move_file": "source target owner",
}
OTHER_TOOLS = {
    "rent_car": "driver pickup_city start_date days",
    "resize_image": "image_file width height",
    "issue_refund": "invoice_id buyer total",
    "ping_server": "address attempts zone",
    "schedule_backup": "folder first_run copies",
    "invite_member": "member contact access",
}
PEOPLE = "Amara Bjorn Chen Dalia Emeka Farah Goran Hana Ivan Jorge Keiko Liam Mei Nadia Omar Priya Rosa Sven"
PLACES = "Lisbon Osaka Nairobi Denver Oslo Lima Hanoi Perth Cairo Quito Leeds Turin Busan Accra Riga Austin"
PARTS = "auth billing cache search upload report gateway profile export queue session payment index mailer"
TROUBLES = "timeout crash review cleanup migration outage upgrade audit"
# For each kind of value, the fields that hold it. Any other field holds a number.
FIELDS = {
    "person": "assignee customer attendee sender reviewer guest owner driver buyer member",
    "place": "city origin destination pickup_city",
    "date": "date since start_date first_run",
    "path": "path source target image_file folder",
    "email": "recipient email contact",
    "title": "subject title",
    "part": "service branch",
    "host": "host url address",
    "id": "user_id parcel_id invoice_id",
}
CHOICES = {
    "units": "metric imperial",
    "priority": "low normal high urgent",
    "status": "pending shipped delivered cancelled",
    "currency": "EUR USD JPY GBP",
    "level": "debug info warning error",
    "role": "admin editor viewer",
    "access": "read write full",
    "region": "eu-west us-east ap-south",
    "zone": "internal public staging",
}
SYSTEMS = (
    "You are an agent that uses tools. Reply in JSON.",
    "You call functions for the user. Answer with JSON only.",
    "You are a step in an automated pipeline. Your output is parsed as JSON.",
)


def pick(words: str, rng: random.Random) -> str:
    return rng.choice(words.split())


def value_of(field: str, rng: random.Random) -> str | int:
    if field in CHOICES:
        return pick(CHOICES[field], rng)
    values = {
        "person": pick(PEOPLE, rng),
        "place": pick(PLACES, rng),
        "date": f"{rng.randint(2021, 2027)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}",
        "path": f"{pick('src data docs tmp', rng)}/{pick(PARTS, rng)}.{pick('py txt csv png', rng)}",
        "email": f"{pick(PEOPLE, rng).lower()}@{pick(PARTS, rng)}.example",
        "title": f"{pick(PARTS, rng)} {pick(TROUBLES, rng)}",
        "part": pick(PARTS, rng),
        "host": f"{pick(PARTS, rng)}{rng.randint(1, 9)}.example",
        "id": f"{rng.choice('ABKMTX')}{rng.randint(100, 9999)}",
    }
    kind = next((kind for kind, fields in FIELDS.items() if field in fields.split()), None)
    return values[kind] if kind else rng.randint(1, 60)


def as_output(records: list[Record], rng: random.Random) -> str:
    """As a tool might print them: a table, or pairs of keys and values."""
    if separator := rng.choice([",", " | ", None, None]):
        rows = [list(records[0]), *(record.values() for record in records)]
        return "\n".join(separator.join(map(str, row)) for row in rows)
    pair = rng.choice(["{}={}", "{}: {};"])
    return "\n".join(" ".join(pair.format(*item) for item in record.items()) for record in records)


def task(tool: str, fields: list[str], rng: random.Random) -> str:
    records = [{field: value_of(field, rng) for field in fields} for _ in range(rng.randint(1, 3))]
    wishes = ", ".join(f"{field.replace('_', ' ')} {value}" for field, value in records[0].items())
    request = f"{tool.replace('_', ' ')} with {wishes}"
    signature = f"{tool}({', '.join(fields)})"
    output = as_output(records, rng)
    return rng.choice(
        [
            f"Tool: {signature}\nRequest: {request}.\nWrite the tool call as a JSON object.",
            f'Please {request}.\nYou have {signature}. Give JSON with the keys "name" and "arguments".',
            f"The tool {tool} returned:\n{output}\nConvert this output to JSON.",
            f"Output of {tool}:\n{output}\nReturn these rows as a JSON array of objects.",
            f"{signature} failed for these inputs:\n{output}\nWrite a JSON error report.",
        ]
    )


def write_prompts(file: Path, tools: dict[str, str], count: int, seed: int) -> None:
    rng = random.Random(seed)
    with file.open("w", encoding="utf-8") as out:
        for _ in range(count):
            tool = rng.choice(list(tools))
            row = {"system": rng.choice(SYSTEMS), "prompt": task(tool, tools[tool].split(), rng)}
            print(json.dumps(row), file=out)


if __name__ == "__main__":
    write_prompts(Path(sys.argv[1]), TOOLS, count=320, seed=0)
    write_prompts(Path(sys.argv[2]), OTHER_TOOLS, count=48, seed=1)
