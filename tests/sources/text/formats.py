from merlin.loader.storage.formats import CSV, JSONL


def text_format(path):
    return next((format.name for format in (CSV, JSONL) if format.has_suffix(path)), None)
