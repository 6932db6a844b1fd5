"""Models by hub id or folder. These are tiny and random, but in their publishers' layouts."""

import json

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from cwbench.api import ConceptModel, UserError
from cwbench.backbones import from_module, load_backbone, resolve_layer, split
from cwbench.backbones.labels import outputs_of
from cwbench.nn import input_at, output_at
from cwbench.runner.planning import plan
from cwbench.runner.request import Request

X = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TINY = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
TINY |= {"intermediate_size": 16, "image_size": 32, "patch_size": 8}
TIMM = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def vit(transformers, tmp_path):
    config = transformers.ViTConfig(**TINY, id2label={0: "cat", 1: "dog, hound", 2: "eel"})
    net = transformers.ViTForImageClassification(config).eval()
    net.save_pretrained(tmp_path / "vit")
    sizes = {"size": {"shortest_edge": 40}, "crop_size": 32}
    transformers.BitImageProcessor(image_mean=[0.5] * 3, **sizes).save_pretrained(tmp_path / "vit")
    return net, str(tmp_path / "vit")


def test_a_classifier_keeps_its_function_labels_and_normalisation(vit):
    net, folder = vit
    backbone = load_backbone(folder, None, 2, keep_head=True)
    assert torch.equal(backbone.net(X), net(X).logits)
    assert outputs_of(["Hound"], backbone)[0] == [1]
    stated = backbone.preprocessing
    assert (stated.mean, backbone.input_size, stated.framing.crop_ratio) == ((0.5,) * 3, 32, 0.8)
    front, _ = split(backbone.net, resolve_layer(backbone, "3")[0], X)
    assert front(X).shape == (2, 17, 16)


@pytest.mark.parametrize("kind", ["dinov2", "clip"])
def test_an_encoder_gets_a_head_on_its_pooled_output(transformers, tmp_path, kind):
    if kind == "clip":
        text = {key: TINY[key] for key in list(TINY)[:4]} | {"vocab_size": 8}
        config = transformers.CLIPConfig(text_config=text, vision_config=TINY)
        assert config.vision_config.hidden_act == "quick_gelu"
    else:
        config = transformers.Dinov2Config(**TINY)
    net = transformers.AutoModel.from_config(config).eval()
    net.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has no image processor"):
        load_backbone(str(tmp_path), None, 4)
    transformers.BitImageProcessor().save_pretrained(tmp_path)
    backbone = load_backbone(str(tmp_path), None, 4, keep_head=True)
    features = input_at(backbone.net, backbone.net.get_submodule(backbone.head), X)
    assert torch.equal(features, getattr(net, "vision_model", net)(X).pooler_output)
    assert (backbone.needs_head, backbone.classes) == (True, 4)
    assert backbone.input_size == {"clip": 32, "dinov2": None}[kind]
    assert not isinstance(split(backbone.net, resolve_layer(backbone, "3")[0], X)[0], nn.Identity)


def test_a_timm_repository_is_built_as_its_config_says(tmp_path):
    net = timm.create_model("vit_tiny_patch16_224", num_classes=3, **TIMM).eval()
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "vit_tiny_patch16_224", "model_args": TIMM}
    config |= {"label_names": ["a", "b", "c"], "pretrained_cfg": {"input_size": [3, 32, 32]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    backbone = load_backbone(str(tmp_path), None, 2, keep_head=True)
    assert torch.equal(backbone.net(X), net(X)) and backbone.labels == ("a", "b", "c")


def test_the_user_chooses_the_tokens_of_a_tower_with_quick_gelu():
    options = {"act_layer": "quick_gelu", "reg_tokens": 2, "num_classes": 3}
    net = timm.models.VisionTransformer(**TIMM, **options).eval()
    backbone, tokens = from_module(net, 3, 32), output_at(net, net.blocks[1], X)
    assert torch.equal(backbone.net(X), net(X)) and not hasattr(net.blocks[1], "tokens")
    for layer, wanted in (("2:cls", tokens[:, :1]), ("blocks.1:patches", tokens[:, 3:])):
        model = ConceptModel(backbone.net, resolve_layer(backbone, layer)[0], nn.Identity())
        assert torch.equal(model.maps(X).flatten(2).mT, wanted)
        with model.editing(torch.zeros_like):
            edited = output_at(backbone.net, backbone.net.blocks[1], X)
        assert (edited == 0).all(2).sum() == wanted.shape[:2].numel()
        assert not isinstance(split(backbone.net, model.layer, X)[0], nn.Identity)
    assert model.maps(X).shape == (2, 16, 4, 4)
    with pytest.raises(UserError, match="not a numbered block that gives a class token"):
        resolve_layer(load_backbone("small-cnn", None, 2), "2:cls")


def test_a_requested_size_is_never_changed(vit, shared_data, tmp_path):
    def planned(size):
        options = {"task": "folder", "data": shared_data / "zebra", "results": tmp_path}
        return plan(Request(methods=["lda"], backbone=vit[1], settings=size, **options))

    with pytest.raises(UserError, match="takes only 32 px images, not 64"):
        planned({"task.image_size": 64})
    assert "resized to that" in planned({})[0].site.splits.notes[-1]


def test_a_transformer_is_trained_gently_and_its_record_says_so(vit, shared_data, tmp_path):
    def recorded(backbone, settings=None):
        options = {"task": "folder", "data": shared_data / "zebra", "results": tmp_path}
        request = Request(methods=["lda"], backbone=backbone, settings=settings or {}, **options)
        budget = plan(request)[0].record.setup.budget
        return budget.get("learning_rate"), budget.get("clip")

    assert recorded(vit[1]) == (0.002, 1)
    assert recorded(vit[1], {"train.learning_rate": 0.01}) == (0.01, 1)
    assert recorded(vit[1], {"train.clip": 0}) == (0.002, 0)
    assert recorded("small-cnn") == (0.02, None)


def test_remote_code_is_refused_and_not_run(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(UserError, match="needs code from its own repository"):
        load_backbone(str(tmp_path), None, 2)
    assert not (tmp_path / "ran").exists()


def test_a_misspelt_id_lists_the_nearest(monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.HFValidationError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match="Did you mean facebook/dinov2-small"):
        load_backbone("facebook/dinov2-smal", None, 2)
