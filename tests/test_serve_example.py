"""examples/fastapi_app.py, which also shows that the server works when it is mounted."""

import io
import runpy

import numpy as np
import pytest
from onnx import helper

from served import ROOT, running, save
from support import onnx_model

pytest.importorskip("fastapi")
triton = pytest.importorskip("tritonclient.http")
Image = pytest.importorskip("PIL.Image")


def test_both_kinds_of_endpoint(tmp_path, monkeypatch):
    node = helper.make_node("ReduceMean", ["image", "axes"], ["scores"], keepdims=0)
    image = np.full((1, 3, 224, 224), 2, np.float32)
    model = onnx_model(node, {"image": image}, constants={"axes": [2, 3]}, varying=[0])
    monkeypatch.setenv("MODEL", str(save(tmp_path / "colours.onnx", model)))
    photo = io.BytesIO()
    Image.new("RGBA", (300, 200), (0, 255, 128, 255)).save(photo, "PNG")
    with running(runpy.run_path(ROOT / "examples/fastapi_app.py")["app"]) as client:
        status, best = client.call("/classify", photo.getvalue())
        assert status == 200 and [row["class"] for row in best] == [1, 2, 0]
        assert best[0]["score"] == pytest.approx((1 - 0.456) / 0.224, 1e-3)
        assert client.call("/classify", b"text")[0] == 400
        assert client.call("/classify", bytes((16 << 20) + 1))[0] == 413
        with triton.InferenceServerClient(f"{client.address}/inference") as real:
            tensor = triton.InferInput("image", image.shape, "FP32").set_data_from_numpy(image)
            np.testing.assert_allclose(real.infer("colours", [tensor]).as_numpy("scores"), 2, 1e-5)
            with pytest.raises(triton.InferenceServerException, match="no endpoint"):
                real.get_log_settings()
