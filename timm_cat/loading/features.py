"""What `features_only=True` returns."""

from typing import Any

from timm.models._features import FeatureGetterNet
from torch import Tensor


class Features(FeatureGetterNet):
    """timm's feature getter, with the controls that its other feature wrappers have."""

    __jit_unused_properties__ = ("return_layers",)
    model: Any

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.model.set_grad_checkpointing(enable)

    def no_weight_decay(self) -> set[str]:
        return {f"model.{name}" for name in self.model.no_weight_decay()}

    @property
    def return_layers(self) -> dict[str, str]:
        return {self.feature_info.module_name(index): str(index) for index in self.out_indices}  # type: ignore

    @return_layers.setter
    def return_layers(self, layers: dict[str, str]) -> None:
        """transformers' TimmBackbone sets this to get every stage."""
        self.out_indices = [i for i, info in enumerate(self.feature_info.info) if info["module"] in layers]  # type: ignore

    def forward(self, x: Tensor) -> list[Tensor]:
        features = self.model.forward_intermediates(x, self.out_indices, norm=self.norm, intermediates_only=True)
        assert isinstance(features, list)  # Narrows the type for TorchScript.
        return features


def feature_cfg(model_args: dict[str, Any], feature_cls: Any = None, out_indices: Any = None, **rest: Any) -> Any:
    given = dict(rest.get("feature_cfg") or {})
    feature_cls, out_indices = given.pop("feature_cls", feature_cls), given.pop("out_indices", out_indices)
    norms = model_args.get("stage_norms", False)
    norm = any(norms) if isinstance(norms, list | tuple) else bool(norms)
    if out_indices is None:
        out_indices = len(model_args["depths"]) if "depths" in model_args else min(3, model_args["depth"])
    if feature_cls in (None, "getter"):
        return {"feature_cls": Features, "out_indices": out_indices, "norm": norm} | given
    if norm:
        raise ValueError(f"feature_cls={feature_cls!r} would skip the stage norms: use the default")
    flatten = {"flatten_sequential": True} if feature_cls in ("list", "dict", "hook") else {}
    return {"feature_cls": feature_cls, "out_indices": out_indices, **flatten} | given
