"""`train.recording=FOLDER`: a server's requests, each with the answer that it was given."""

import random
import warnings
from pathlib import Path

from ddtree.analysis.api import load_recording
from ddtree.errors import DDTreeError
from ddtree.experiments.data import Request
from ddtree.experiments.record.models import vocab_size
from ddtree.recordings.served import LoggedRequest, ServedRecording
from ddtree.recordings.served.format import Server

from .settings import TrainSettings

SOURCE = "recording"


def recorded_requests(folder: Path, settings: TrainSettings) -> list[Request]:
    """A random sample of `train.prompts` of them. None of their text is printed."""
    train = settings.train
    recording = load_recording(folder)
    if not isinstance(recording, ServedRecording):
        raise DDTreeError(f"{folder} is a sweep's; train.recording takes a server's")
    _check_target(recording.server, settings)

    limit = train.max_prompt_tokens
    usable = [logged for logged in recording.requests if logged.opening.prompt_length <= limit]
    if not usable:
        raise DDTreeError(
            f"{folder} holds no prompt of at most {limit} tokens; raise train.max_prompt_tokens"
        )
    random.Random(train.seed).shuffle(usable)
    requests = [_request(logged) for logged in usable[: train.prompts]]
    print(f"prompts: {len(requests):,} of the {len(recording):,} requests in {folder}")
    if too_long := len(recording) - len(usable):
        print(f"         {too_long:,} are left out, being longer than train.max_prompt_tokens")
    return requests


def _check_target(server: Server, settings: TrainSettings) -> None:
    """One model may go by several names, so only another vocabulary is refused."""
    target = settings.target.path
    if server.vocab_size != vocab_size(settings):
        raise DDTreeError(
            f"the recording is of {server.target}, whose vocabulary is not that of {target}; set target.path"
        )
    if Path(server.target).name != Path(target).name:
        warnings.warn(f"the recording is of {server.target}, and target.path is {target}", stacklevel=1)


def _request(logged: LoggedRequest) -> Request:
    tokens = logged.tokens().tolist()
    prompt_length = logged.opening.prompt_length
    return Request(SOURCE, tokens[:prompt_length], answer=tokens[prompt_length:])
