"""Changes to the step that floodmark writes around a torch.nn.Module."""

from collections.abc import Iterator

from floodmark.advice.change import Change, half_type
from floodmark.analysis import Analysis


def changes(analysis: Analysis) -> Iterator[Change]:
    card, trains = analysis.settings.card, analysis.step.mode == "training"
    if not analysis.settings.changes.precision:
        half = half_type(card)
        code = f'with torch.autocast("{"cuda" if card else "cpu"}", torch.{half}):\n    outputs = model(inputs)'
        code += "  # and the loss" if trains else ""
        cost = "less precise activations" + ("; needs a torch.amp.GradScaler" if trains and half == "float16" else "")
        yield Change("precision", f"Autocast to {half}", cost, 2, code, lambda x: x.having(precision=f"mixed_{half}"))
    if trains and analysis.step.trainer.optimizer != "SGD":
        code = "optimizer = torch.optim.SGD(model.parameters(), lr=0.01)"
        cost = "trains differently: tune the learning rate again"
        yield Change("optimizer", "Use SGD, which keeps no slots", cost, 2, code, lambda x: x.having(optimizer="sgd"))
