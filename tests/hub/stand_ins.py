"""Kernel repositories in plain PyTorch with the real ones' signatures, and a Hub that serves them on loopback."""

import hashlib
import json
import re
import uuid
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40

# Follows flash attention's documented contract: causal masks align to the last key, and windows are inclusive.
FLASH_ATTENTION = """
import torch

calls = []

def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    softmax_scale=None, causal=False, window_size=(-1, -1), EXTRA=None,
):
    assert q.shape[-1] == k.shape[-1] == v.shape[-1] and cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert max_seqlen_q >= cu_seqlens_q.diff().max() and max_seqlen_k >= cu_seqlens_k.diff().max()
    calls.append(dict(causal=causal, window_size=window_size, EXTRA=EXTRA))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    sinks, outputs = SINKS, []
    sizes = cu_seqlens_k.diff().tolist()
    for queries, keys, values in zip(q.split(cu_seqlens_q.diff().tolist()), k.split(sizes), v.split(sizes)):
        back = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        left, right = (len(k) if size < 0 else size for size in window_size)
        hidden = (back > left) | (-back > (0 if causal else right))
        scores = (torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], dim=-1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], values))
    return torch.cat(outputs)

def flash_attn_func(q, k, v, **options):
    raise NotImplementedError("Only a vision tower would call this.")
"""
SONIC_MOE = """
import enum, types, torch

enums = types.SimpleNamespace(ActivationType=enum.Enum("ActivationType", "SWIGLU GEGLU REGLU"))

def moe_general_routing_inputs(x, scores, tokens, experts, w1, b1, w2, b2, E, activation_type, concat_layout, **rest):
    assert activation_type.name == "SWIGLU" and concat_layout and b1 is None and E == w1.shape[-1]
    gate, up = torch.einsum("nd,idn->ni", x[tokens], w1[..., experts]).chunk(2, dim=-1)
    results = torch.einsum("ni,din->nd", torch.nn.functional.silu(gate) * up, w2[..., experts])
    return torch.zeros_like(x).index_add(0, tokens, results * scores[:, None]), None
"""
# Rows come sorted by expert, and `layout` gives each row's expert, or -1 for the rows that pad a group.
DEEP_GEMM = """
import types, torch

def m_grouped_bf16_gemm_nn_contiguous(x, matrices, out, layout, use_psum_layout):
    out.copy_(torch.einsum("ni,nio->no", x.nan_to_num(), matrices[layout.clamp(min=0)]))

def m_grouped_bf16_gemm_nt_contiguous(x, matrices, out, layout, use_psum_layout):
    m_grouped_bf16_gemm_nn_contiguous(x, matrices.mT, out, layout, use_psum_layout)

def get_mk_alignment_for_contiguous_layout():
    return 4

def __getattr__(name):  # Transformers also looks up the FP8 functions.
    if name.startswith("__"):
        raise AttributeError(name)
    return types.SimpleNamespace(per_token_cast_to_fp8=NotImplemented)
"""
SOURCES = {"kernels-community/sonic-moe": SONIC_MOE, "kernels-community/deep-gemm": DEEP_GEMM}
for _name, _extra in (("flash-attn2", "dropout_p"), ("flash-attn3", "softcap")):
    SOURCES[f"kernels-community/{_name}"] = FLASH_ATTENTION.replace("EXTRA", _extra).replace("SINKS", "None")
for _name, _extra in (("vllm-flash-attn3", "s_aux"), ("flash-attn4", "learnable_sink")):
    SOURCES[f"kernels-community/{_name}"] = FLASH_ATTENTION.replace("EXTRA", _extra).replace("SINKS", _extra)


def write_repository(folder, source):
    for backend in ("cpu", "cuda"):
        variant = folder / "build" / f"torch-{backend}"
        variant.mkdir(parents=True)
        (variant / "__init__.py").write_text(source)
        metadata = {"name": "stand-in", "id": f"_stand_in_{uuid.uuid4().hex}", "version": 1, "license": "Apache-2.0"}
        (variant / "metadata.json").write_text(
            json.dumps(metadata | {"python-depends": [], "backend": {"type": backend}})
        )
    return folder


class HubHandler(BaseHTTPRequestHandler):
    """Its server has `repositories` (name to folder and version), `trusted` publishers and a list of `requests`."""

    def log_message(self, *args):
        pass

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        body, error = self.content(path)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(404 if error else 200)
        headers = {"Content-Length": len(data), "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def content(self, path):
        if match := re.fullmatch(r"/api/organizations/([^/]+)/overview", path):
            return {"name": match[1], "trustedKernelPublisher": match[1] in self.server.trusted}, None
        match = re.fullmatch(r"(?:/api)?/kernels/([^/]+/[^/]+)/(\w+)(?:/[^/]+/?(.*))?", path)
        if match is None or match[1] not in self.server.repositories:
            return {}, "RepoNotFound"
        (folder, version), action, inner = self.server.repositories[match[1]], match[2], match[3]
        if action == "refs":
            branch = {"name": f"v{version}", "ref": f"refs/heads/v{version}", "targetCommit": COMMIT}
            return {"branches": [branch], "tags": [], "converts": []}, None
        if action == "resolve":
            return ((folder / inner).read_bytes(), None) if (folder / inner).is_file() else ({}, "EntryNotFound")
        entries = [
            {"path": entry.relative_to(folder).as_posix(), "type": "file" if entry.is_file() else "directory"}
            | {
                "size": entry.stat().st_size,
                "oid": hashlib.sha1(entry.read_bytes() if entry.is_file() else b"").hexdigest(),
            }
            for entry in (folder / (inner or "")).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        ]
        return (entries if action == "tree" else {"id": match[1], "sha": COMMIT}), None
