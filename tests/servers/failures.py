"""Ways to keep real vLLM from starting: the profile's settings, the finding, and words of its message.

`config` changes the model's config.json.
"""

VLLM_FAILURES = {
    "unknown-flag": ({"args": ["--no-such-flag"]}, "bad-argument", "unrecognized arguments: --no-such-flag"),
    "context": ({"context": "64k"}, "context-too-long", "(65536) is greater"),
    "small-cache": (
        {"context": "8k", "args": ["--num-gpu-blocks-override", "2"]},
        "kv-cache-too-small",
        "8192",
    ),
    "tool-parser": ({"tool_parser": "absent"}, "bad-argument", "invalid tool call parser: absent"),
    "backend": ({"attention_backend": "absent"}, "attention-backend-unusable", "ABSENT"),
    "quantisation": ({"quantization": "absent"}, "bad-argument", "Unknown quantization method: absent"),
    "architecture": (
        {"config": {"model_type": "next", "architectures": ["NextForCausalLM"]}},
        "model-unsupported",
        "`next`",
    ),
    "remote-code": (
        {"config": {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}},
        "remote-code-needed",
        "custom code",
    ),
    "missing-layer": ({"config": {"num_hidden_layers": 31}}, "model-unloadable", "layers.30"),
    "no-rule": ({"config": {"hidden_act": "wobble"}}, "unknown-cause", "KeyError: 'wobble' (at "),
    "chat-template": (
        {"args": ["--chat-template", "/absent/template.jinja"]},
        "unknown-cause",
        "/absent/template.jinja",
    ),
}
