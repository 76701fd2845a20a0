"""The start-up hook, in new processes."""

import pytest

from .support import python


@pytest.mark.parametrize("first", ["pass", "import timm_cat", "import importlib.util as u; u.find_spec('timm')"])
def test_timm_has_our_models_whatever_came_first(first, tmp_path):
    python(
        "-W",
        "error::ImportWarning",
        "-c",
        f"{first}; import timm; timm.create_model('cat_tiny', device='meta')",
        cwd=tmp_path,
    )


def test_start_up_imports_nothing_else():
    script = "import sys; print(*sys.modules)"
    assert not {"torch", "timm", "timm_cat"} & set(python("-c", script).stdout.split())


def test_it_can_be_turned_off():
    script = "import timm; assert not timm.is_model('cat_tiny'); import timm_cat; assert timm.is_model('cat_tiny')"
    python("-c", script, env={"TIMM_CAT_AUTOLOAD": "0"})


def test_a_broken_install_leaves_timm_working():
    result = python("-c", "import sys; sys.modules['einops'] = None; import timm; timm.create_model('test_resnet')")
    assert "timm-cat could not register its models" in result.stderr


def test_the_extras_and_triton_are_optional():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "onnx", "onnxscript", "onnxruntime", "openvino"]))
import timm, torch, timm_cat
model, x = timm.create_model("cat_tiny", depths=(1,), num_heads=2, use_kernels=True).eval(), torch.randn(1, 3, 30, 30)
torch.testing.assert_close(timm_cat.optimize(model, x)(x), model(x))
"""
    assert "Triton is not installed" in python("-c", script, env={"TRITON_INTERPRET": "1"}).stderr
