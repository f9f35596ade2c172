"""The answer, in one sentence."""

from floodmark.analyzer.hardware.devices import Device
from floodmark.diagnosis import words
from floodmark.diagnosis.finding import Finding
from floodmark.diagnosis.reasons import Reason
from floodmark.frontends.logs.failure import Failure

# {memory} is the memory that ran out, and {who} the framework.
_HEADLINES: dict[Reason | None, str] = {
    "full": "{memory} ran out: the program needs more than there is.",
    "request_too_large": "{memory} ran out: one request is too large by itself, so freeing memory would not help.",
    "fragmentation": "{memory} ran out through fragmentation: enough was unused, but in pieces that were too small.",
    "padding": "{memory} ran out, largely through padding: a TPU rounds the last axes of each array up.",
    "already_full": "{memory} was full before this step, which is small.",
    "other_process": "{memory} ran out because something other than {who}, probably another process, holds much of it.",
    "outside_framework": "{memory} ran out because this process holds much of it outside {who}'s tensors.",
    "small_share": "{memory} ran out while {who} had only a small part of it: probably another process has the rest.",
    "refused": "{memory} was not full: the driver refused a request that the free memory could hold.",
    "limit": "{who} reached a limit that was set on its share of {memory}.",
    "library": "The GPU's driver or one of its libraries could not start, most often for lack of free memory.",
    "driver": "The GPU or its driver does not work as it should. The log shows no lack of memory.",
    "shared_memory": "Shared memory ran out, through which processes pass data. It is a small part of the host's RAM.",
    "paging_file": "Windows had no more memory to promise: the host's RAM and the paging file were all taken.",
    "job_limit": "{platform} killed the process for using more RAM than its job or container may.",
    "killed": "{platform} killed the process because {memory} ran out.",
    "corrupt_size": "The size that was asked for is corrupt, and no amount of memory would help.",
    "warning": "The log shows no failed allocation, only a warning.",
    "workspace": "{memory} ran out on a convolution's workspace: temporary memory for its algorithm, not a tensor.",
    "leftovers": "{memory} ran out because the program holds far more than one step of this model needs.",
    "fits_easily": "{memory} ran out, but not because of this model, which fits easily.",
    None: "{memory} ran out. The log does not show what filled it.",
}


def headline(failure: Failure, device: Device, finding: Finding) -> str:
    memory, reason = words.memory(failure, device), finding.reason
    if finding.culprit and failure.kind == "warning":
        return f"The log shows only a warning, but the step does not fit. The cause is {finding.culprit}."
    if finding.culprit:
        return words.capital(f"{memory} ran out. The cause is {finding.culprit}.")
    if reason == "killed" and failure.platform is None:
        return "The process was killed, most likely because the host's RAM ran out."
    if reason is None and failure.kind == "algorithm":
        return "cuDNN found no way to run a convolution. That is often for lack of GPU memory; the log does not say."
    if reason is None and failure.kind == "onnxruntime" and failure.device is None:  # its words are alike on all
        return "Memory ran out: the card's if the session uses one, and otherwise the host's RAM."
    if reason is None and failure.program:
        return words.capital(f"{memory} ran out in a step that XLA compiled.")
    who, platform = words.framework(failure), words.PLATFORMS.get(failure.platform)
    return words.capital(_HEADLINES[reason].format(memory=memory, who=who, platform=platform))
