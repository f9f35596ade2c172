"""Why a model's files could not be fetched from its hub."""

from collections.abc import Iterator
from typing import Any

from floodmark.analyzer.errors import FloodmarkError

_UNREACHABLE = frozenset("ConnectionError TransportError URLError Timeout TimeoutError OfflineModeIsEnabled".split())


def why_not_fetched(name: object, error: BaseException) -> str:
    """A sentence with the way out. Empty for an error that is not the hub's."""
    kinds, status = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}, status_behind(error)
    folder = "give a folder with its config.json"
    if "GatedRepoError" in kinds:
        return f"{name} is gated. Accept its terms on its page and log in with `hf auth login`, or {folder}."
    if "RepositoryNotFoundError" in kinds or status == 404:
        return f"The hub has no model {name}, or it is private. Check the name, log in, or {folder}."
    if status in (401, 403):
        return f"The hub refuses access to {name} (HTTP {status}): it is gated or private. Log in, or {folder}."
    if status or kinds & {*_UNREACHABLE, "LocalEntryNotFoundError"}:
        answer = f" (HTTP {status})" * bool(status)
        return f"The hub is unreachable{answer}, and {name} is not in the cache. Check the network, or {folder}."
    return ""


def fetch_file(get_file: Any, preset: str, path: str) -> Any:
    """KerasHub says "no such file" whatever the hub has answered, which would size another model than the preset's."""
    try:
        return get_file(preset, path)
    except Exception as error:
        is_optional = path != "config.json" and status_behind(error) in (403, 404)  # Kaggle has given both
        if not is_optional and (reason := why_not_fetched(preset, error)):
            raise FloodmarkError(reason) from None
        raise


def status_behind(error: BaseException) -> int:
    """Of HTTP. 0 where no server has answered."""
    statuses = (getattr(getattr(cause, "response", None), "status_code", 0) for cause in _causes(error))
    return next(filter(None, statuses), 0)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
