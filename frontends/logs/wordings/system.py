"""The wordings for RAM: NumPy's, the operating system's, and those of schedulers and notebook services."""

import re
from dataclasses import replace

from floodmark.analyzer.hardware.devices import HOST
from floodmark.analyzer.units import KIB, MIB
from floodmark.frontends.logs.failure import Failure, Platform, Request, Usage
from floodmark.frontends.logs.figures import SHAPE, SIZE, shaped, size_in, sized

# What glibc and bash call SIGKILL, in each of their common languages.
_KILLED = (
    "Killed|Get\xf6tet|Processus arr\xeat\xe9|Tu\xe9|Matado|Ucciso|Morto|Unicestwiony|Ge\xeblimineerd|D\xf6dad|Zabit|"
    "Tapettu|Kil\u0151ve|Dr\xe6bt|Sl\xe5et ihjel|Terbunuh|Dibunuh|S\xfcre\xe7 durduruldu|\xd6ld\xfcr\xfcld\xfc|"
    "\u0423\u0431\u0438\u0442\u043e?|\u0412\u0431\u0438\u0442(?:\u043e|\u0438\u0439)|"
    "\u5f37\u5236\u7d42\u4e86|\u5df2\u6740\u6b7b|\u5f37\u5236\u7d50\u675f|\uc8fd\uc5c8\uc74c|"
    "B\u1ecb (?:bu\u1ed9c k\u1ebft th\xfac|gi\u1ebft)"
)
# A progress bar ends in no newline, so the shell's word may follow anything.
_SIGNAL = (
    rf"(?:{_KILLED})(?![a-z])|(?:zsh:|\d|\+) killed\b|\(killed\)|SIGKILL|signal:? (?:9\b|killed)"
    r"|(?i:exit(?:ed with)? ?(?:code|status)|return ?code) ?[:=(]? ?(?:137|-9)\b|Exited \(137\)"
    r"|[Kk]ernel (?:appears to have |has )?died|KernelRestarter: restarting"
    r"|session crashed|tcmalloc: large alloc.{0,600}\^C"
)
# Who says that it was for memory; the more particular first.
_PLATFORMS: dict[Platform, str] = {
    "kaggle": "tried to allocate more memory than is available|Notebook (?:Exceeded Allowed Compute|Out of Memory)",
    "colab": "all available RAM",
    "ray": "node running low on memory|killed due to memory pressure|RayOutOfMemoryError",
    "slurm": r"oom[-_]kill events?|task \d+: Out Of Memory|Exceeded (?:job|step) memory limit|exceeded memory limit \("
    r"|(?<!\w)OUT_OF_ME(?:MORY|\+)",
    "scheduler": r"TERM_MEMLIMIT|job killed: [pv]?mem |use an instance type with more memory",
    "kubernetes": r"(?<!\")OOMKilled|low on resource: memory|condition: \[MemoryPressure",
    "container": r"[Mm]emory cgroup out of memory|CONSTRAINT_MEMCG|OOMKilled\": true|killed due to memory usage",
    "kernel": r"oom[-_]kill|Out of memory: Kill|anon-rss:",
}
_OVER_LIMIT: tuple[Platform, ...] = "slurm", "scheduler", "container"


def array(flat: str) -> Failure | None:
    pattern = rf"Unable to allocate (?:{SIZE} for an )?array with shape \({SHAPE}\) and data type ([\w<>|]+)?"
    found = re.search(pattern, flat)
    if not found:
        return None
    request = shaped(found[3], found[4] or "unknown")
    if request.size is None and found[1]:
        request = replace(sized(found[1], found[2]), shape=request.shape, dtype=request.dtype)
    return Failure("array", request, HOST)


def setting(flat: str) -> Failure | None:
    """It is not RAM as such that ran out."""
    if re.search(r"WinError 1455|paging file is too small|os error 1455|error code: <1455>", flat):
        return Failure("paging_file", Request(), HOST)
    shared = (
        r"(?:out of|insufficient|allocate) shared memory|killed by signal: Bus error|unable to write to file </torch_"
        r"|(?:creating|extend) (?:shared memory segment )?/dev/shm"
        r"|shared memory object </torch_[^>]{0,60}>.{0,30}No space"
    )
    return Failure("shared_memory", Request(), HOST) if re.search(shared, flat) else None


def process(flat: str) -> Failure | None:
    platform = next((name for name, signs in _PLATFORMS.items() if re.search(signs, flat)), None)
    if platform:
        is_over_limit = platform in _OVER_LIMIT or (platform == "kubernetes" and "OOMKilled" in flat)
        limit = platform if is_over_limit else ""
        return Failure("killed", Request(), HOST, usage=_usage(flat), platform=platform, limit=limit)
    if found := re.search(r"(?:unable to mmap|Failed to allocate|memory allocation of) (\d{1,30}) bytes", flat):
        return Failure("process", Request(int(found[1])), HOST)
    if re.search(r"MemoryError|bad_alloc|bad allocation|Cannot allocate memory|C error: out of memory", flat):
        return Failure("process", Request(), HOST)
    return Failure("killed", Request(), HOST) if re.search(_SIGNAL, flat) else None


def _usage(flat: str) -> Usage:
    if found := re.search(r"exceeded memory limit \((\d{1,20}) > (\d{1,20})\)", flat):  # Slurm
        return Usage(int(found[2]) * KIB, in_use=int(found[1]) * KIB)
    if found := re.search(r"Max Memory : (\d{1,20}) MB", flat):  # LSF
        return Usage(size_in(flat, "Total Requested Memory : {}"), in_use=int(found[1]) * MIB)
    capacity = size_in(
        flat, r"was running was \S{1,20} / {}", r"memory: usage \d{1,20}kB, limit {}", r"Limits:.{0,60}?memory: {}"
    )
    used = "memory used={}", "was using {}", r"total-vm:[^a]{1,30}anon-rss:{}", "job killed: [pv]?mem {}"
    taken = size_in(flat, "was running was {} /")  # Ray: by all of the node's processes
    return Usage(capacity, max(capacity - taken, 0) if capacity and taken else None, size_in(flat, *used))
