"""MaskingTrainer, and a criterion inside the models of Transformers and Lightning.

examples_driver.py runs this file, in the process that has imported those libraries. It also runs by itself:
pytest tests/library_checks.py
"""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kit.compare import assert_same_bits
from kit.training import assert_learned_the_same, learned, samples_seen, snapshot, step
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, StackDataset

import masking_fast as mf

NAMES = ["cat", "dog", "car", "truck"]
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 1}
WORDS = torch.randint(1, 8, (8, 5), generator=torch.Generator().manual_seed(0))
CLASSES, TAGS = WORDS[:, 0] % 4, (WORDS % 4).where(WORDS != 3, -100)
TOKENS = WORDS.where(WORDS != 3, -100)


def bert(kind=hf.BertForSequenceClassification, **options):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(hf.BertConfig(**SIZES, **no_dropout, **{"id2label": dict(enumerate(NAMES))} | options))


def gpt():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))


def t5():
    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def switch():
    sizes = {"vocab_size": 8, "d_model": 8, "d_kv": 8, "d_ff": 8, "num_heads": 1, "num_experts": 2}
    layers = {
        "num_layers": 2,
        "num_sparse_encoder_layers": 1,
        "num_decoder_layers": 2,
        "num_sparse_decoder_layers": 1,
    }
    config = hf.SwitchTransformersConfig(**sizes, **layers, decoder_start_token_id=0)
    model = hf.SwitchTransformersForConditionalGeneration(config)
    model.forward = partial(model.forward, output_router_logits=True)
    return model


def marian():
    sizes = {
        "vocab_size": 8,
        "decoder_vocab_size": 11,
        "d_model": 16,
        "encoder_layers": 0,
        "decoder_layers": 1,
    }
    tokens = {"pad_token_id": 0, "decoder_start_token_id": 0, "share_encoder_decoder_embeddings": False}
    return hf.MarianMTModel(
        hf.MarianConfig(**sizes, **tokens, decoder_ffn_dim=8, dropout=0.0)
    ).requires_grad_()


def experts():
    routing = {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **routing, num_key_value_heads=1))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def trainer_of(model, labels=CLASSES, arguments=(), kind=mf.MaskingTrainer, **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    steps = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    descent = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    settings = hf.TrainingArguments if kind is mf.MaskingTrainer else hf.Seq2SeqTrainingArguments
    data = StackDataset(input_ids=WORDS, labels=labels)
    arguments = settings("run", **quiet | steps | descent | dict(arguments))
    return kind(model, arguments, train_dataset=data, eval_dataset=data, **options)


def without_noise(classes, **options):
    return {"mask": mf.Mask.identity(classes), "loss_options": {"learn": False, **options}}


def assert_steps_down(trainer, loss):
    """The trainer reports `loss`, and its one step of plain descent is down that loss's gradient."""
    weights = list(trainer.model.parameters())
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    expected = [weight.detach() - gradient for weight, gradient in zip(weights, gradients, strict=True)]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "labels", "classes"),
    [
        (bert, CLASSES, 4),
        (lambda: bert(hf.BertForTokenClassification), TAGS, 4),
        (lambda: bert(hf.BertForMaskedLM), TOKENS, 8),
        (gpt, TOKENS, 8),
        (t5, TOKENS.flip(1), 8),
        (marian, TOKENS, 11),
    ],
    ids=["texts", "tags", "masked", "causal", "encoder-decoder", "two vocabularies"],
)
def test_with_no_noise_accumulated_batches_have_the_models_own_loss_of_the_whole_step(make, labels, classes):
    model = make()
    assert_steps_down(trainer_of(model, labels, **without_noise(classes)), model(WORDS, labels=labels).loss)


def test_a_mixture_of_experts_keeps_its_balancing_loss():
    model, whole = experts(), {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    assert_steps_down(trainer_of(model, TOKENS, whole, **without_noise(8)), model(WORDS, labels=TOKENS).loss)


@pytest.mark.parametrize("labels", [CLASSES, F.one_hot(CLASSES, 4) * 0.8 + 0.05], ids=["hard", "soft"])
def test_class_weights_and_the_arguments_smoothing_are_those_of_cross_entropy(labels):
    model, weight = bert(problem_type="single_label_classification"), torch.tensor([1, 5, 0.5, 2])
    trainer = trainer_of(model, labels, {"label_smoothing_factor": 0.2}, **without_noise(4, weight=weight))
    assert_steps_down(trainer, F.cross_entropy(model(WORDS).logits, labels, weight, label_smoothing=0.2))


def test_it_joins_the_trainer_that_generates():
    class Translator(mf.MaskingTrainer, hf.Seq2SeqTrainer):
        pass

    trainer = trainer_of(t5(), TOKENS, {"predict_with_generate": True}, Translator)
    trainer.train()
    assert samples_seen(trainer.criterion) == (TOKENS != -100).sum()
    assert trainer.predict(trainer.eval_dataset).predictions.dtype == "int64"  # tokens, and not logits


def test_the_best_model_comes_back_with_its_own_transition():
    every_step = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "max_steps": 3}
    scores = iter([0, 1, 0])
    trainer = trainer_of(
        bert(), CLASSES, every_step | best, compute_metrics=lambda _: {"score": next(scores)}
    )
    trainer.train()
    assert samples_seen(trainer.criterion) == 2 * len(WORDS)


def test_a_saved_model_opens_alone_and_brings_its_mask_and_transition_to_a_trainer():
    trainer = trainer_of(bert(), mask=mf.Mask.from_pairs([("cat", "dog")], NAMES))
    trainer.train()
    trainer.save_model("saved")
    model, report = hf.BertForSequenceClassification.from_pretrained("saved", output_loading_info=True)
    assert not any(report.values())
    again = trainer_of(model)
    assert again.criterion.mask == trainer.criterion.mask
    assert_learned_the_same(again.criterion, trainer.criterion)
    assert again.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"])

    others = dict(enumerate("abcd"))
    other_task = trainer_of(hf.BertForSequenceClassification.from_pretrained("saved", id2label=others))
    assert_learned_the_same(other_task.criterion, mf.MaskingLoss(4))


def test_each_run_of_a_model_init_learns_afresh():
    trainer = trainer_of(None, model_init=lambda: bert())
    trainer.train()
    first = snapshot(trainer.criterion)
    trainer.train()
    torch.testing.assert_close(snapshot(trainer.criterion), first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trainer_of(bert(), mask=NAMES[::-1]), "name their classes differently"),
        (lambda: trainer_of(bert(), mask=5), "5 and 4 classes"),
        (lambda: trainer_of(bert(), loss_options={"reduction": "mean"}), "no compute_loss_func or reduction"),
        (lambda: trainer_of(bert(), compute_loss_func=print), "no compute_loss_func"),
        (lambda: trainer_of(torch.nn.Linear(1, 1)), "mask must be given"),
        (lambda: trainer_of(bert(), F.one_hot(CLASSES, 4).float()).train(), "one class for each sample"),
        (lambda: trainer_of(bert(problem_type="multi_label_classification")).train(), "multi_label"),
        (lambda: trainer_of(bert(), TAGS).train(), r"got \[2, 4\] and labels of \[2, 5\]"),
        (lambda: trainer_of(bert()).train(resume_from_checkpoint="run"), "has no masking_loss.pt"),
        (lambda: trainer_of(switch(), TOKENS).train(), "cannot add the model's own .*z_loss"),
    ],
)
def test_what_the_trainer_cannot_do_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class WithCriterion(hf.BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.criterion = mf.MaskingLoss(
            mf.Mask.tridiagonal(4), weight=torch.arange(1, 5, device="cpu").float()
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [hf.BertForSequenceClassification, WithCriterion])
def test_from_pretrained_starts_a_criterion_that_the_file_lacks_and_keeps_one_that_it_holds(kind, dtype):
    saved, logits = bert(kind), 6.0 * F.one_hot(CLASSES, 4)
    expected = getattr(saved, "criterion", bert(WithCriterion).criterion)
    for _ in range(3 * (kind is WithCriterion)):
        step(partial(expected, checked=CLASSES), logits, CLASSES.roll(1))
        step(expected, logits, CLASSES)
    saved.save_pretrained("saved")
    found = WithCriterion.from_pretrained("saved", dtype=dtype).train().criterion
    assert_same_bits(step(found, logits, CLASSES), step(expected, logits, CLASSES))
    assert_same_bits((snapshot(found), learned(found)), (snapshot(expected), learned(expected)))


class Classifier(L.LightningModule):
    def __init__(self, mask, transition):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.criterion = torch.nn.Embedding(8, 4), mf.MaskingLoss(mask, transition=transition)

    def training_step(self, batch):
        return self.criterion(self.model(batch[:, 0]), batch[:, 1] % 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_lightning_saves_a_mask_among_the_hyperparameters_and_keeps_the_state_whole_under_bf16():
    mask = mf.Mask.tridiagonal(NAMES)
    module = Classifier(mask, mf.MaskingLoss(mask).transition())
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
    trainer = L.Trainer(
        max_epochs=1, accelerator="cpu", precision="bf16-true", logger=CSVLogger("."), **quiet
    )
    trainer.fit(module, DataLoader(WORDS, 4))
    again = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert again.hparams.mask == mask
    assert samples_seen(again.criterion) == len(WORDS)
    torch.testing.assert_close(snapshot(again.criterion), snapshot(module.criterion), rtol=0, atol=0)
