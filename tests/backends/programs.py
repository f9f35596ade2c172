from textwrap import dedent

import floodmark


def analyze(folder, code, **options):
    (folder / "train.py").write_text(dedent(code).removeprefix("\n"))
    return floodmark.analyze(str(folder / "train.py"), **{"device": "T4", **options}).to_dict()


def stages(report):
    return [(stage["kind"], stage["line"], stage["batch"]) for stage in report["stages"]]
