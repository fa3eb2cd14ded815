"""`patch_causal_lm`, against the same models unpatched."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from helpers import TOLERANCES, run_python
from torch.testing import assert_close

import keel

transformers = pytest.importorskip("transformers")

CLASSES = 53
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 1}
MODELS = {
    "gpt2": SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": LLAMA,
    "gemma2": LLAMA | {"head_dim": 8, "final_logit_softcapping": 1.5},
    "cohere": LLAMA | {"logit_scale": 0.3},
    "granite": LLAMA | {"logits_scaling": 3.0},
    "phi": LLAMA,  # Its head has a bias.
    "mixtral": LLAMA | {"num_local_experts": 2, "output_router_logits": True},
}


def tiny(name="llama", device="cpu"):
    """Its weights are large enough for a softcap to matter."""
    options = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(name, vocab_size=CLASSES, **options, **MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device).train()


def patched_and_not(name="llama", device="cpu"):
    model = tiny(name, device)
    return keel.patch_causal_lm(copy.deepcopy(model)), model


def batch(device="cpu", rows=2):
    tokens = torch.randint(3, CLASSES, (rows, 9))
    labels = tokens.clone()
    for row in range(rows):
        labels[row, : 2 * row % 7] = -100
    return {"input_ids": tokens.to(device), "labels": labels.to(device)}


def assert_same_step(ours, theirs, inputs, dtype=torch.float32):
    outputs = []
    for model in (ours, theirs):
        model.zero_grad()
        with torch.autocast(inputs["labels"].device.type, dtype, enabled=dtype != torch.float32):
            outputs.append(model(**inputs))
        outputs[-1].loss.backward()
    assert outputs[0].logits is None
    assert outputs[1].logits.numel()
    assert_close(outputs[0].loss, outputs[1].loss, rtol=TOLERANCES[dtype], atol=0)
    grads = [[p.grad for p in m.parameters() if p.requires_grad] for m in (ours, theirs)]
    largest = max(grad.abs().max().item() for grad in grads[1])
    for got, want in zip(*grads, strict=True):
        assert (got - want).abs().max() <= TOLERANCES[dtype] * largest


@pytest.mark.parametrize("name", MODELS)
def test_the_same_loss_and_gradients(name):
    ours, theirs = patched_and_not(name)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    tied = ours.get_output_embeddings().weight is ours.get_input_embeddings().weight
    assert tied == (name in ("gpt2", "gemma2", "cohere"))
    assert_same_step(ours, theirs, batch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_every_device_and_under_autocast(device, dtype):
    assert_same_step(*patched_and_not("gemma2", device), batch(device), dtype)


def test_a_bf16_model_keeps_its_f32_loss():
    ours, theirs = (model.bfloat16() for model in patched_and_not())
    inputs = batch()
    assert_close(ours(**inputs).loss, theirs(**inputs).loss, rtol=2**-8, atol=0)


def test_the_keywords_of_the_loss():
    ours, theirs = patched_and_not()
    inputs = batch()
    for keywords in (
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": inputs["labels"].flip(1)},
        {"ignore_index": 5, "labels": inputs["labels"].clamp(min=5)},
    ):
        assert_same_step(ours, theirs, inputs | keywords)


def test_checkpointing_a_frozen_head_and_a_resized_vocabulary():
    models = patched_and_not()
    for model in models:
        torch.manual_seed(1)
        model.resize_token_embeddings(CLASSES + 11, mean_resizing=False)
        model.set_output_embeddings(torch.nn.Linear(16, CLASSES + 11).requires_grad_(False))
        model.activation_checkpointing_enable()
    assert_same_step(*models, batch())


def test_a_later_hook_on_the_heads_input_still_counts():
    models = patched_and_not()
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    assert_same_step(*models, batch())


def test_copies_stay_patched_and_patching_twice_changes_nothing():
    ours, theirs = patched_and_not("gemma2")
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model in (copy.deepcopy(ours), loaded, keel.patch_causal_lm(ours)):
        assert_same_step(model, theirs, batch())


def test_a_tuple_has_no_logits_either():
    (ours, theirs), inputs = patched_and_not(), batch()
    got, want = (model(**inputs, return_dict=False) for model in (ours, theirs))
    assert_close(got[0], want[0])
    assert got[1] is None
    assert len(got) == len(want)


def test_a_compiled_model():
    ours, theirs = patched_and_not()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_step(compiled, theirs, batch() | {"use_cache": False})


def test_generation_and_evaluation_keep_their_logits():
    (ours, theirs), inputs = patched_and_not("gemma2"), batch()
    tokens = inputs["input_ids"]

    def results(model):
        model(**inputs)
        unlabelled = model(tokens).logits
        with torch.no_grad():
            without_grad = model(**inputs)
        evaluated = model.eval()(**inputs)
        text = model.generate(tokens, max_new_tokens=3, do_sample=False)
        return unlabelled, without_grad[:2], evaluated[:2], text

    assert_close(results(ours), results(theirs), rtol=0, atol=0)


def test_a_bad_label_is_named_and_leaves_the_model_usable():
    (ours, theirs), inputs = patched_and_not(), batch()
    bad = inputs["labels"].clone()
    bad[1, 4] = CLASSES
    with pytest.raises(keel.OutOfRangeError, match=rf"\[1, 4\] = {CLASSES}"):
        ours(inputs["input_ids"], labels=bad)
    assert ours.lm_head(torch.ones(1, 2, 16)).shape == (1, 2, CLASSES)
    assert_same_step(ours, theirs, inputs)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
def test_trainer_with_gradient_accumulation(name, tmp_path):
    """The batches have different numbers of labels, so a mean of their means would be wrong."""
    pytest.importorskip("accelerate")
    inputs = batch(rows=12)
    samples = [{key: x[row] for key, x in inputs.items()} for row in range(12)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )

    def results(model):
        fused = []
        model.register_forward_hook(lambda _, __, output: fused.append(output.logits is None))
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
        trainer.train()
        steps = [[step["loss"], step["grad_norm"]] for step in trainer.state.log_history[:2]]
        logits = torch.tensor(trainer.predict(samples).predictions)
        return sum(fused), (torch.tensor(steps), model.state_dict(), logits)

    (fused, got), (unfused, want) = map(results, patched_and_not(name))
    assert (fused, unfused) == (6, 0)
    assert_close(got, want)


def changing_its_logits(change):
    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = change(self, self.lm_head(self.model(input_ids)[0]))
            return {"loss": self.loss_function(logits, labels, CLASSES), "logits": logits}

    return Model(tiny().config)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, z: z.clamp(-30, 30),
        lambda model, z: z + torch.arange(CLASSES),
        lambda model, z: z * model.model.norm.weight[0],
        lambda model, z: z[..., :-1],
    ],
    ids=["clamped", "biased", "learnt_scale", "sliced"],
)
def test_other_changes_to_the_logits_are_refused(change):
    model = changing_its_logits(change)
    original = model.loss_function
    with pytest.raises(ValueError, match="Keel cannot match the head of this Model"):
        keel.patch_causal_lm(model)
    assert model.training
    assert model.loss_function is original
    assert not model.lm_head._forward_hooks


def test_other_heads_and_losses_are_refused():
    class Adapted(torch.nn.Linear):
        pass

    adapted, hooked, custom, late = tiny(), tiny(), tiny(), keel.patch_causal_lm(tiny())
    adapted.lm_head = late.lm_head = Adapted(16, CLASSES)
    hooked.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    custom.loss_function = lambda logits, **_: logits.sum()
    for model, reason in (
        (adapted, "not a plain nn.Linear"),
        (hooked, "it has hooks"),
        (custom, "its loss_function"),
        (tiny(device="meta"), "not loaded"),
        (tiny().model, "cannot match"),
    ):
        with pytest.raises(ValueError, match=reason):
            keel.patch_causal_lm(model)
    with pytest.raises(ValueError, match=r"not a plain nn\.Linear"):
        late(**batch())
    with pytest.raises(TypeError, match="model is a Linear"):
        keel.patch_causal_lm(torch.nn.Linear(2, 2))


DISTILGPT2 = "distilbert/distilgpt2"


def test_distilgpt2():
    """Its logits are near -100, where f32 is coarse, so both forms are held against f64."""
    text = "A keel runs along the bottom of a ship, and keeps it upright."
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(DISTILGPT2)(text).input_ids])
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2, **no_dropout).train()

    def with_gradients(loss):
        return loss.item(), torch.autograd.grad(loss, list(model.parameters()))

    theirs = with_gradients(model(tokens, labels=tokens).loss)
    output = keel.patch_causal_lm(model)(tokens, labels=tokens)
    assert output.logits is None
    assert model.lm_head.weight is model.transformer.wte.weight
    ours = with_gradients(output.loss)
    logits = model.double()(tokens).logits[0, :-1]
    loss, exact = with_gradients(torch.nn.functional.cross_entropy(logits, tokens[0, 1:]))

    def error(grads):
        return max(a.sub_(b).abs_().max() for a, b in zip(grads, exact, strict=True))

    assert ours[0] == pytest.approx(loss, rel=TOLERANCES[torch.float32])
    assert error(ours[1]) <= 2 * error(theirs[1])


def test_the_fine_tuning_example(tmp_path):
    """On a narrow model with the whole vocabulary, whose logits take 196 MiB."""
    example = Path(__file__).parents[2] / "examples/finetune_language_model.py"
    if not example.exists():
        pytest.skip("needs the checkout")
    transformers.AutoTokenizer.from_pretrained(DISTILGPT2).save_pretrained(tmp_path)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)).save_pretrained(tmp_path)
    sizes = ["--steps", 2, "--batch", 8, "--length", 128]
    text = run_python(example, "--model", tmp_path, "--learning-rate", 0.01, *sizes)
    losses = torch.tensor(
        [list(map(float, x)) for x in re.findall(r"loss (\S+), .* (\S+)\n", text)]
    )
    assert_close(losses[:, 0], losses[:, 1], rtol=1e-5, atol=0)
    assert losses[1, 0] < losses[0, 0]
    assert int(re.search(r"saved (-?\d+) MiB", text)[1]) > 196
