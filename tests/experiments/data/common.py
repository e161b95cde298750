from ddtree.experiments.data import DataSettings, load_examples


def load(path=None, **options):
    paths = [str(p) for p in path] if isinstance(path, list) else path and str(path)
    return load_examples(DataSettings(path=paths, **options))


def prompts(path=None, **options):
    return [example.prompt for example in load(path, **options)]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
