import copy
import json
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
from PIL import Image

from timm_cat import load_model, optimize
from timm_cat.engines import cpu_engines
from timm_cat.engines import optimize as optimize_module
from timm_cat.engines.cache import cache_folder
from timm_cat.engines.int8 import PORTABLE, Int8Linear, PolynomialGELU, Scheme, Seen, openvino_scheme
from timm_cat.engines.onnx_graph import to_onnx
from timm_cat.engines.openvino_engine import OpenVINOEngine, precision_hint
from timm_cat.tasks import predict as predict_module

from .support import GOLDEN, agree, close, golden, mini, photo, photo_batch, python


def test_golden_logits_at_any_batch_and_size_from_several_threads(caplog):
    model, images = load_model(GOLDEN).train(), golden()["classify/input"]
    before = copy.deepcopy(model.state_dict())
    fast = optimize(model, images)
    assert list(fast.engines) == [(3, 224, 224)] and model.training
    close(model.state_dict(), before, 0)
    close(fast(images), golden()["classify/logits"])
    shapes = [(1, 224, 224), (5, 224, 224), (0, 224, 224), (2, 50, 70), (1, 1, 1), (1, 448, 224), (3, 229, 33)]
    batches = [torch.randn(batch, 3, height, width) for batch, height, width in 2 * shapes]
    expected = [model.eval()(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(fast, batches)), expected)
    assert "eagerly" not in caplog.text
    fast.model.head.fc.bias += 1  # Only a size that ran eagerly would show it.
    close(fast(batches[3]), expected[3])
    with pytest.raises(ValueError, match="3 channels"):
        fast(torch.randn(1, 1, 224, 224))


def test_golden_features():
    images = golden()["dense_97x130/input"]
    fast = optimize(load_model(GOLDEN, features_only=True), images)
    close(fast(images), [golden()[f"dense_97x130/stage{i}"] for i in range(4)])


@pytest.mark.parametrize("kind", ["cat", "sincos"])
def test_lower_precisions(kind, monkeypatch):
    monkeypatch.setattr(cpu_engines, "openvino_scheme", lambda _: PORTABLE)
    model, (example, images) = mini(kind), torch.randn(2, 4, 3, 40, 60)
    for precision in ("bfloat16", "float16", "int8"):
        fast = optimize(model, example, precision, calibration=[(torch.randn(16, 3, 40, 60), None)])
        agree(fast(images), model(images), precision)
    assert not torch.allclose(fast(images), model(images), atol=1e-4)


def test_int8_serves_other_sizes_too(caplog, monkeypatch):
    monkeypatch.setattr(cpu_engines, "openvino_scheme", lambda _: PORTABLE)  # So narrow a layer is faster as it is.
    model, images = mini("vit", depth=2), torch.randn(2, 3, 40, 33)
    fast = optimize(model, torch.randn(1, 3, 16, 16), "int8")
    with torch.inference_mode():
        outputs = fast(images)
    assert 1e-4 < (outputs - model(images)).norm() / model(images).norm() < 0.05 and "eagerly" not in caplog.text


@pytest.mark.downloads
def test_a_pretrained_vit_serves_other_sizes_in_bfloat16(caplog):
    model = load_model("vit_classic_small_patch16_224")
    other_sizes = cpu_engines.AnySize(model.requires_grad_(False), 3, "bfloat16", [])
    for images in (photo_batch(model)[:1, :, :150], torch.randn(1, 3, 20, 3)):
        agree(other_sizes(images), model(images), "bfloat16")
    assert "eagerly" not in caplog.text


def test_other_sizes_run_eagerly_where_a_trace_could_miss_a_branch(caplog):
    model, images = mini("vit", depth=1), torch.randn(1, 3, 32, 32)
    model.register_forward_pre_hook(lambda _, inputs: -inputs[0] if inputs[0].shape[2] == 32 else inputs[0])
    close(optimize(model, torch.randn(1, 3, 16, 16))(images), model(images))
    assert "run eagerly" in caplog.text


@pytest.mark.parametrize("scheme", [Scheme(True, True), Scheme(True, False)])
def test_int8_as_convolutions_and_as_matrix_products(scheme, monkeypatch):
    monkeypatch.setattr(cpu_engines, "openvino_scheme", lambda _: scheme)
    model, (example, images) = mini("vit", depth=2), torch.randn(2, 4, 3, 16, 24)
    with torch.inference_mode():
        fast = optimize(model, example, "int8")
    error = (fast(images) - model(images)).norm() / model(images).norm()
    assert 1e-4 < error < 0.05


@pytest.mark.parametrize("as_convolution", [True, False])
def test_int8_sums_do_not_overflow_on_the_worst_input(as_convolution):
    """Every input is at the top level, and the weights share a sign, with their largest ones side by side or apart."""
    layer = torch.nn.Linear(64, 32)
    layer.weight.data = torch.rand(32, 64) ** torch.arange(32.0)[:, None]
    x, seen = torch.ones(1, 50, 64), Seen(-torch.ones(64), torch.ones(64), torch.zeros(64))
    graph = to_onnx(Int8Linear(layer, seen, False, Scheme(True, as_convolution)).eval(), x)
    expected = layer(x).detach()
    torch.testing.assert_close(OpenVINOEngine(graph, "float32")(x)[0], expected, rtol=0.02, atol=0.1)
    if not as_convolution:
        (exported,) = onnxruntime.InferenceSession(graph).run(None, {"images": x.numpy()})
        torch.testing.assert_close(torch.from_numpy(exported), expected, rtol=0.02, atol=0.1)


@pytest.mark.parametrize("as_convolution", [True, False])
def test_int8_keeps_the_zeros_of_a_sparse_gelu_output(as_convolution):
    """Rounded off zero, the idle inputs would add up to more than the one that fires."""
    layer = torch.nn.Linear(1024, 32, bias=False)
    layer.weight.data = torch.rand(32, 1024) + 1
    x = torch.eye(50, 1024)[None] * torch.linspace(5, 50, 50)[:, None]
    seen = Seen(-torch.ones(1024), torch.ones(1024), torch.zeros(1024))
    x[0, :, -1] = -0.17
    graph = to_onnx(Int8Linear(layer, seen, True, Scheme(True, as_convolution)).eval(), x)
    torch.testing.assert_close(OpenVINOEngine(graph, "float32")(x)[0], layer(x).detach(), rtol=0.02, atol=0)


def test_the_cache_serves_only_the_same_model(capsys):
    model, images = mini("vit", depth=1), torch.randn(1, 3, 16, 16)

    def traces():
        close(optimize(model, images)(images), model(images))
        return "tracing" in capsys.readouterr().err

    assert traces() and not traces()
    model.head.bias.data[0] += 1e-6
    assert traces()
    model.global_pool = "avg"
    assert traces()
    with model.patch_embed.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-9, 9)):
        assert traces() and traces()
    for entry in cache_folder().glob("*.graph"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert traces() and not traces()


@pytest.mark.downloads
@pytest.mark.parametrize(("name", "size"), [("cat_small", 64), ("vit_classic_base_patch16_224", 224)])
def test_a_pretrained_model_takes_a_blank_example(name, size):
    model = load_model(name, img_size=size)
    fast = optimize(model, torch.zeros(1, 3, size, size), "int8")
    images = photo_batch(model)
    agree(fast(images), model(images), "int8")


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_wrong_engine_raises(precision, monkeypatch):
    monkeypatch.setattr(optimize_module, "engine_at_size", lambda *args: lambda x: torch.zeros(len(x), 10))
    with pytest.raises(RuntimeError, match="disagrees with the original"):
        optimize(mini(), torch.randn(1, 3, 20, 20), precision)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"precision": "int4"}, "precision"),
        ({"example": torch.zeros(0, 3, 8, 8)}, "example"),
        ({"calibration": []}, "no images"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(ValueError, match=message):
        optimize(mini(), **{"example": torch.randn(1, 3, 8, 8), "precision": "int8"} | args)


def test_the_module_can_be_pickled_and_refuses_other_weights_and_forks():
    model, images = mini("vit", depth=1), torch.randn(1, 3, 16, 16)
    fast = optimize(model, images)
    close(pickle.loads(pickle.dumps(fast))(images), fast(images), 0)
    with pytest.raises(RuntimeError, match="optimize that again"):
        torch.nn.Sequential(fast).load_state_dict(torch.nn.Sequential(fast).state_dict())

    def in_the_child():
        with pytest.raises(RuntimeError, match="spawn"):
            fast(images)

    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    child.start(), child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("capabilities", "hints"),
    [(["FP32"], "f32 f32 f32"), (["FP32", "BF16"], "f32 bf16 f32"), (["BF16", "FP16"], "f32 bf16 f16")],
)
def test_a_type_that_the_processor_lacks_runs_as_float32(capabilities, hints):
    assert [precision_hint(name, capabilities) for name in ("float32", "bfloat16", "float16")] == hints.split()


@pytest.mark.parametrize(("feature", "bounded"), [("avx2", True), ("avx_vnni", False), ("avx512_vnni", False)])
def test_both_kinds_of_vnni_are_recognised(feature, bounded, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, feature: True})
    assert openvino_scheme(False).bounded_pairs == bounded


def test_predict_checks_the_engine_on_no_photo_of_the_users(monkeypatch, tmp_path):
    examples = []
    monkeypatch.setattr(predict_module, "optimize", lambda model, example, _: examples.append(example) or model)
    for colour in ("black", "red"):
        Image.new("RGB", (9, 9), colour).save(tmp_path / "a.png")
        list(predict_module.predict(mini(), [tmp_path / "a.png"], precision="int8"))
    assert torch.equal(*examples)


def test_the_polynomial_is_close_to_gelu():
    x = torch.linspace(-30, 30, 60001)
    close(PolynomialGELU()(x), torch.nn.functional.gelu(x), 0.004)


def test_predict_with_a_precision(cli, tmp_path):
    torch.save(mini(depths=(1,), num_heads=1, embed_dim=64).state_dict(), tmp_path / "w.pth")
    photo().save(tmp_path / "a.png")
    command = ["predict", tmp_path / "a.png", "--checkpoint", tmp_path / "w.pth", "--json"]
    plain, fast = (json.loads(cli(*command, *extra)[1])[0]["predictions"][0] for extra in ([], ["--precision", "int8"]))
    assert fast["index"] == plain["index"] and 0 < abs(fast["probability"] - plain["probability"]) < 0.02


def test_openvino_is_imported_without_its_telemetry():
    script = "import sys, timm_cat.engines.extras as e; e.require_openvino(); print(*sys.modules)"
    assert not any(name.startswith("openvino_telemetry") for name in python("-c", script).stdout.split())
