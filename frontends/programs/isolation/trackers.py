"""Switches experiment trackers off, or to local files. The gateway would drop what they send, and they would fail."""

import os

from floodmark.frontends.tracing.patching import Original, when_imported

_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def install() -> None:
    os.environ.update(_OFF)
    when_imported(
        "wandb", "init", lambda init, *arguments, **options: init(*arguments, **options | {"mode": "disabled"})
    )
    when_imported("wandb", "login", lambda *arguments, **options: True)
    # Every way of naming MLflow's server ends in these.
    when_imported("mlflow.tracking._tracking_service.utils", "_get_store", _with_local_store)
    when_imported("mlflow.tracking._model_registry.utils", "_get_store", _with_local_store)


def _with_local_store(
    original: Original, store_uri: str | None = None, *arguments: object, **options: object
) -> object:
    if str(store_uri).startswith(("http", "databricks", "postgres", "mysql", "mssql")):
        store_uri = "sqlite:///" + os.path.join(os.environ["TMPDIR"], "mlflow.db")
    return original(store_uri, *arguments, **options)
