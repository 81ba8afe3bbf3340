import pytest
import torch

from qd4v_core import devices
from qd4v_core.devices import choose_dtype, uses_openvino
from qd4v_core.errors import InputError

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def a_processor_with_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "QD4V_PRECISION"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("name", ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"])
@pytest.mark.parametrize(
    ("limit", "dtype"),
    [
        ("", torch.bfloat16),
        ("avx512_core_amx", torch.bfloat16),
        ("AVX512_CORE_VNNI", torch.float32),
        ("AVX2", torch.float32),
    ],
)
def test_bfloat16_is_chosen_only_if_onednn_may_use_its_instructions(
    monkeypatch, name, limit, dtype
):
    monkeypatch.setenv(name, limit)
    assert choose_dtype("auto", CPU) == dtype


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("forced", ["float32", "bfloat16"])
def test_either_precision_can_be_forced_on_any_processor(monkeypatch, native, forced):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setenv("QD4V_PRECISION", forced)
    assert choose_dtype("auto", CPU) == getattr(torch, forced)
    assert choose_dtype("float32", CPU) == torch.float32


def test_an_unknown_precision_is_named(monkeypatch):
    monkeypatch.setenv("QD4V_PRECISION", "bf16")
    with pytest.raises(InputError, match=r"QD4V_PRECISION is 'bf16'.*float32 or bfloat16"):
        choose_dtype("auto", CPU)


def test_without_onednn_bfloat16_is_not_chosen():
    with torch.backends.mkldnn.flags(enabled=False):
        assert choose_dtype("auto", CPU) == torch.float32


def test_openvino_is_taken_where_it_gains_or_where_it_is_named(monkeypatch):
    def uses(runtime, avx512=False, device=CPU):
        monkeypatch.setenv("QD4V_RUNTIME", runtime)
        monkeypatch.setattr(devices, "has_avx512", lambda: avx512)
        return [uses_openvino(device, x) for x in (torch.float32, torch.bfloat16, torch.int8)]

    monkeypatch.setattr(devices.platform, "machine", lambda: "AMD64")
    monkeypatch.setattr(devices, "_has_openvino", lambda: True)
    assert uses("") == [False, True, True]
    assert all(uses("auto", avx512=True) + uses("openvino"))
    assert not any(uses("torch", avx512=True) + uses("openvino", device=torch.device("meta")))
    with pytest.raises(InputError, match="auto, torch or openvino"):
        uses("fast")
