"""What a trained agent has learnt: its predictions, its distance from optimal, and its export."""

from typing import TYPE_CHECKING

from sb3_ais._lazy import lazy_names

if TYPE_CHECKING:
    from sb3_ais.analysis.certificate.certify import certify as certify
    from sb3_ais.analysis.episode import draw_predictions as draw_predictions, record_gif as record_gif
    from sb3_ais.analysis.export import export_onnx as export_onnx
    from sb3_ais.analysis.insight import Insight as Insight, inspect as inspect

__all__, __getattr__ = lazy_names(
    __name__,
    {
        "insight": "Insight inspect",
        "certificate.certify": "certify",
        "episode": "draw_predictions record_gif",
        "export": "export_onnx",
    },
)
