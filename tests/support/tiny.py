"""A tiny Llama with random weights, and a task that it can learn: answer with the digit in the prompt."""

import json

import torch
import torch.distributed.checkpoint as dcp
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from slurm_rl.types import Episode, TrainingSample

VOCAB = 100  # not a multiple of 128, so the trainer has to pad it
BOS, EOS = 0, 1
WORDS = ["<s>", "</s>", "<unk>", "<user>", "<system>", "<assistant>", "say", *"0123456789"]
WORDS += [f"w{chr(97 + index // 26)}{chr(97 + index % 26)}" for index in range(VOCAB - len(WORDS))]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %} <{{ message.role }}> {{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)
CHAT_TEMPLATE = TEMPLATE.replace("{% endfor", "{% if message.role == 'assistant' %} </s>{% endif %}{% endfor")
SHAPE = dict(hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4, head_dim=64)
# Constants unlike those that Megatron builds in, and a context so short that every band of frequencies matters.
ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=4.0,
    low_freq_factor=0.5,
    high_freq_factor=3.0,
    original_max_position_embeddings=32,
)


def tokenizer(template=TEMPLATE):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = decoders.WordPiece()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=template
    )


def model(tied, seed=0, **shape):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCAB,
        num_key_value_heads=2,
        **SHAPE | shape,
        max_position_embeddings=256,
        tie_word_embeddings=tied,
        rope_parameters=dict(ROPE),
        initializer_range=0.05,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    built = LlamaForCausalLM(config)
    for name, parameter in built.named_parameters():
        if "norm" in name:  # all ones would hide a norm that is loaded into the wrong place
            parameter.data.uniform_(0.8, 1.2)
    return built


def save_model(folder, tied, seed=0):
    model(tied, seed).save_pretrained(folder, max_shard_size="50GB" if tied else "500KB")
    tokenizer().save_pretrained(folder)
    return folder


def episode(prompt, reply, advantage, logprobs=None):
    return Episode([TrainingSample(prompt, reply, logprobs or [-4.6] * len(reply))], advantage=advantage)


def reply_logprobs(llama, prompt, reply, temperature=1.0):
    """The independent answer: transformers, one sequence at a time."""
    prompt, reply = list(prompt), list(reply)
    logits = llama(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(reply)), reply]


def tensors(checkpoint):
    """The weights and Adam's moments in a checkpoint, read by torch alone."""
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    state = {
        key: torch.empty(one.size, dtype=one.properties.dtype) for key, one in stored.items() if hasattr(one, "size")
    }
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    return state


def save_config(folder, model_folder):
    rows = [{"prompt": f"say {digit}", "answer": str(digit)} for digit in range(4)]
    (folder / "digits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "launcher": "local",
        "run_dir": str(folder / "run"),
        "steps": 4,
        "model": {"name": str(model_folder), "max_seq_len": 32},
        "data": {"train": "digits.jsonl", "overlap": "keep"},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 32, "max_new_tokens": 3},
        "trainer": {"lr": 1e-3, "micro_batch_tokens": 256},
        "generator": {"vllm": {"kv_cache_memory_bytes": 2**26}},
        "weights": {"bucket_mb": 0.2},
        "timeouts": {"startup_s": 600, "step_s": 120, "sync_s": 60},
    }
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config))
    return folder / "tiny.yaml"
