"""The one thing to do next, for the end of the short text."""

from floodmark.report.record import Record

_REMEDIES = {
    "results": "Predict batch by batch, and keep only what you need.",
    "earlier": "Delete the models and results that you no longer need before this step.",
    "pipeline": "Shorten that buffer, or cache to a file.",
    "cache": "Use a shorter context, or fewer sequences at once.",
    "logits": "Keep only the last token's logits, or prefill in chunks.",
    "wrapper": "Drop the TimeDistributed wrapper.",
    "attention": "Use a shorter sequence or a smaller batch.",
    "softmax": "Use a smaller batch, or compute the loss in chunks.",
    "labels": "Use sparse labels.",
    "weights": "Make that layer smaller, or its input.",
    "stacked_weights": "Compile with jit_compile=False.",
    "timesteps": "Use shorter sequences or a smaller batch.",
    "sequence": "Use shorter sequences or a smaller batch.",
}
_ADVISE = "`floodmark advise` with the same arguments tries changes, and prints their code."
_SOLVE = "`floodmark solve` with the same arguments finds the largest batch."


def next_step(record: Record) -> str:
    """Empty for a graph, which cannot be built again."""
    if record.runtime == "plain":
        return ""
    if record.fits is None and record.gaps:
        return "Close what is listed under Not seen, and ask again."
    if record.fits is None:
        card = "--device T4 (or your card)" if record.backend or not record.layers else "--device CARD"
        return f"For a verdict, add {card} or --host-memory 16GiB."
    if record.fits:
        return f"Nothing needs to change. {_SOLVE * bool(record.layers)}".strip()
    if record.leading.fits is not False:
        failing = next((x for x in record.stages or () if x.fits is False), None)
        return f"See the stage that does not fit, with --stage {failing.number}." if failing else _ADVISE
    if record.concurrency * record.workers > 1:
        target = "concurrency" if record.concurrency > 1 else "workers"
        return f"Serve fewer at once. `floodmark solve --for {target}` with the same arguments tells how many fit."
    cause = record.cause
    if cause and cause.kind in _REMEDIES:
        return f"{_REMEDIES[cause.kind]} {_ADVISE}"
    if 2 * record.leading.breakdown["dataset"] > record.leading.peak_bytes:
        return f"Feed the data in batches, and not as whole arrays. {_ADVISE}"
    if any(claim.kind == "any_batch" for claim in record.claims or ()):
        return f"No batch size helps. {_ADVISE}"
    return f"Try a smaller batch. {_SOLVE} `floodmark advise` tries other changes."
