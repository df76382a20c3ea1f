"""`NeoXArgs`: flat GPT-NeoX keys in, frozen typed sections out."""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn, Self, TypeVar

from pydantic import ValidationError

from megatron_lite.config import deepspeed_args, messages
from megatron_lite.config.adaptation import AdaptationConfig
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.conditions import asks_for_something, inert_keys
from megatron_lite.config.coord_check import CoordCheckConfig
from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.config.inference import EvaluationConfig, GenerationConfig
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.layout_check import check_layout
from megatron_lite.config.limits import check_job_size, check_keys
from megatron_lite.config.logging import LoggingConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.neox_keys import (
    HINTS,
    MIRRORS,
    OLDER_EXPERT_KEYS,
    ONLINE_LEARNING,
    UNSUPPORTED,
    unsupported_feature,
)
from megatron_lite.config.objectives import LANGUAGE_MODEL, objective_names, score_size
from megatron_lite.config.older_keys import DEEPSPEED_KEYS, OLDER, in_current_spelling
from megatron_lite.config.optimization import GuardConfig, LossConfig, OptimizerConfig
from megatron_lite.config.precision import KernelConfig, PrecisionConfig
from megatron_lite.config.preference_checks import check_preference_files, check_preference_run
from megatron_lite.config.preferences import PreferenceConfig
from megatron_lite.config.reader import Setting
from megatron_lite.config.schedule import BatchConfig, BatchSizes, RunConfig, ScheduleConfig
from megatron_lite.config.schedule_check import check_curriculum, check_float8_lengths
from megatron_lite.config.section import KeyProblem, Section
from megatron_lite.utils.errors import ConfigError

SECTIONS: dict[str, type[Section]] = {
    "model": ModelConfig,
    "adaptation": AdaptationConfig,
    "tokenizer": TokenizerConfig,
    "data": DataConfig,
    "batch": BatchConfig,
    "run": RunConfig,
    "loss": LossConfig,
    "preferences": PreferenceConfig,
    "optimization": OptimizerConfig,
    "schedule": ScheduleConfig,
    "guards": GuardConfig,
    "coordinates": CoordCheckConfig,
    "precision": PrecisionConfig,
    "kernels": KernelConfig,
    "layout": LayoutConfig,
    "checkpoint": CheckpointConfig,
    "logging": LoggingConfig,
    "launch": LaunchConfig,
    "generation": GenerationConfig,
    "evaluation": EvaluationConfig,
}
PLUGIN_SECTIONS: dict[str, type[Section]] = {}
SELECTORS: dict[type[Section], list[tuple[str, str] | None]] = {}
"""For each of those, the keys and values under which it is read. None stands for always."""

SomeSection = TypeVar("SomeSection", bound=Section)


def sections() -> dict[str, type[Section]]:
    """With the keys of the layer types and the plugins that are registered now."""
    return SECTIONS | {"model": ModelConfig.with_layer_keys()} | PLUGIN_SECTIONS


def section_name(section: type[Section]) -> str:
    return f"{section.__module__}.{section.__qualname__}".lower()


def setting_keys() -> set[str]:
    return {key for section in sections().values() for key in section.model_fields}


def known_keys() -> set[str]:
    """Also those of GPT-NeoX that are no settings here."""
    return {*setting_keys(), *HINTS, *MIRRORS, *UNSUPPORTED, *OLDER, *DEEPSPEED_KEYS}


class NeoXArgs:
    """A checked, frozen config. Make one with `load_config`."""

    adaptation: AdaptationConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    batch: BatchConfig
    run: RunConfig
    loss: LossConfig
    preferences: PreferenceConfig
    optimization: OptimizerConfig
    schedule: ScheduleConfig
    guards: GuardConfig
    coordinates: CoordCheckConfig
    precision: PrecisionConfig
    kernels: KernelConfig
    layout: LayoutConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    launch: LaunchConfig
    generation: GenerationConfig
    evaluation: EvaluationConfig

    config_files: dict[str, str]
    """The text of each file, by its name."""

    _settings: dict[str, Setting]
    _sections: dict[str, Section]

    def __init__(self, settings: Mapping[str, Setting], config_files: Mapping[str, str] | None = None) -> None:
        with _explaining(settings):
            settings = in_current_spelling(settings)
        given = {key: setting.value for key, setting in settings.items() if setting.value is not None}
        problems = _key_problems(settings)
        if "seq_length" in given:
            given.setdefault("max_position_embeddings", given["seq_length"])
        objective = str(given.get("train_impl", LANGUAGE_MODEL)).lower()
        if score_size(objective):
            given.setdefault("score_head_size", score_size(objective))
        elif _is_unsupported_objective(objective):
            del given["train_impl"]  # refused already, with its other keys
        checked = {}
        for name, section in sections().items():
            try:
                checked[name] = section(**{key: given[key] for key in section.model_fields if key in given})
            except ValidationError as error:
                # Not every command needs a model, so keys missing from it are reported when it is asked for.
                errors = [each for each in error.errors() if each["type"] != "missing" or len(each["loc"]) > 1]
                problems += [messages.invalid_value(each, section, settings) for each in errors]
        if problems:
            raise ConfigError("\n".join(dict.fromkeys(problems)))
        vars(self).update(checked, _sections=checked, _settings=dict(settings), config_files=dict(config_files or {}))
        with self.explaining():
            self._check_sections_agree()

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError("a NeoXArgs is frozen; with_keys() makes a changed copy")

    @property
    def has_model(self) -> bool:
        return "model" in self._sections

    @property
    def model(self) -> ModelConfig:
        if not isinstance(model := self._sections.get("model"), ModelConfig):
            missing = [key for key in ("num_layers", "hidden_size", "seq_length") if not self.is_set(key)]
            raise ConfigError(
                f"{', '.join(self.config_files) or 'The config'}: no model is defined, for lack of "
                f"{' and '.join(missing)}. Add that, or also give a model's config, such as mamba-160m."
            )
        return model

    def section(self, kind: type[SomeSection]) -> SomeSection:
        """The values of the keys that a plugin declared with `register_config(kind)`."""
        if isinstance(section := self._sections.get(section_name(kind)), kind):
            return section
        required = [key for key, field in kind.model_fields.items() if field.is_required() and not self.is_set(key)]
        if required:
            raise ConfigError(f"{kind.__module__} needs {' and '.join(required)}. Add that to the config.")
        raise LookupError(f"call register_config({kind.__name__}) before the config is read")

    @property
    def hints(self) -> list[str]:
        """The keys that were given and cannot change a result."""
        return [key for key in self._settings if key in HINTS and self.is_set(key)]

    def inert_keys(self) -> dict[str, str]:
        """The keys that were set and have no effect on training, as far as the config decides, each with the reason."""
        inert = dict(self.model.inert_keys()) if self.has_model else {}
        others = [section for name, section in self._sections.items() if name not in ("model", "generation")]
        for section in others:
            inert |= inert_keys(section, *others)
        inert |= self.among_those_set(dict.fromkeys(GenerationConfig.model_fields, "only generate.py reads it"))
        inert |= self.among_those_set({"eval_results_prefix": "only eval.py reads it"})
        for kind in PLUGIN_SECTIONS.values():
            if reason := self._why_unread(kind):
                inert |= self.among_those_set(dict.fromkeys(kind.model_fields, reason))
        extra = deepspeed_args.without_effect(self.layout.deepspeed_extra_args)
        inert |= {f"deepspeed_extra_args.{key}": reason for key, reason in extra.items()}
        return inert | {key: HINTS[key] for key in self.hints}

    def among_those_set(self, reasons: Mapping[str, str]) -> dict[str, str]:
        """The entries whose keys, which may be dotted, were set to ask for something."""
        return {
            key: reason
            for key, reason in reasons.items()
            if any(asks_for_something(section, key) for section in self._sections.values())
        }

    def is_set(self, key: str) -> bool:
        return key in self._settings and self._settings[key].value is not None

    def origin_of(self, key: str) -> str | None:
        """Where the key was set, such as `model.yml, line 12`."""
        return self._settings[key].origin if self.is_set(key) else None

    def resolved(self, defaults: bool = True) -> dict[str, Any]:
        """Every key with its value, as plain JSON data. Without `defaults`, only the values that differ from them."""
        dumps = (each.model_dump(mode="json", exclude_defaults=not defaults) for each in self._sections.values())
        return {key: value for dump in dumps for key, value in dump.items()}

    def with_keys(self, **keys: Any) -> "NeoXArgs":
        changed = {key: Setting(value, "an override") for key, value in keys.items()}
        return NeoXArgs(self._settings | changed, self.config_files)

    def inheriting_from(self, checkpoint_config: Mapping[str, Any]) -> "NeoXArgs":
        """With the checkpoint's form of RMSNorm, unless one is set: GPT-NeoX's configs do not say which they mean."""
        key = "rms_norm_epsilon_placement"
        if self.is_set(key) or checkpoint_config.get(key, "inside") == "inside":
            return self
        return NeoXArgs(self._settings | {key: Setting(checkpoint_config[key], "the checkpoint")}, self.config_files)

    def to_json(self) -> str:
        return json.dumps({"settings": self._settings, "config_files": self.config_files})

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        return cls({key: Setting(*setting) for key, setting in stored["settings"].items()}, stored["config_files"])

    def batch_sizes(self, world_size: int) -> BatchSizes:
        with self.explaining():
            return self.batch.sizes(self.layout.data_size(world_size))

    def check_layout(self, world_size: int) -> None:
        with self.explaining():
            check_job_size(self.layout, self.batch, self.run, world_size)
            check_layout(self.layout, self.model, self.batch, world_size)

    def check_trainable(self, world_size: int) -> None:
        """Everything that can be known about a training job without reading data or starting a process."""
        self.check_layout(world_size)
        micro = self.batch_sizes(world_size).micro
        for kind in PLUGIN_SECTIONS.values():
            if not self._why_unread(kind) and any(field.is_required() for field in kind.model_fields.values()):
                self.section(kind)  # a missing key shows now, and not when the plugin first reads it
        with self.explaining():
            if self.optimization.optimizer is None:
                raise KeyProblem("it is not set; add `optimizer: {type: Adam, params: {lr: 6e-4}}`", "optimizer")
            check_preference_run(self.data, self.batch, self.loss, self.batch_sizes(world_size))
            if not self.run.budget_keys:
                raise KeyProblem("the run has no length; set it", "train_iters")
            check_float8_lengths(self.batch, self.precision, self.layout, micro)
            if self.evaluation.use_ema and self.evaluation.eval_tasks and not self.optimization.keeps_ema:
                raise KeyProblem("the run keeps no average for eval_tasks; set ema_decay or ema_half_life", "use_ema")
            if self.guards.rollback_after_spikes and not self.checkpoint.save:
                raise KeyProblem("a rollback needs checkpoints; set save", "rollback_after_spikes", "save")
            for mixer in self.model.mixers if self.loss.document_masking else ():
                if not (mixer.config.masks_documents or mixer.config.is_whole_layer):
                    raise KeyProblem(
                        f"the mixer '{mixer.name}' would read across documents. Make it stop at context.documents and "
                        "set masks_documents = True in its config class, or remove this key",
                        "document_masking",
                    )

    def explaining(self) -> AbstractContextManager[None]:
        """Turn a `KeyProblem` into an error that says where its keys were set."""
        return _explaining(self._settings)

    def _why_unread(self, kind: type[Section]) -> str | None:
        values, selectors = self.resolved(), SELECTORS[kind]
        if any(each is None or values.get(each[0]) == each[1] for each in selectors):
            return None
        return " and ".join(f"{key} is not {value}" for key, value in filter(None, selectors))

    def _check_sections_agree(self) -> None:
        check_keys(self._sections.values())
        check_curriculum(self.batch, self.loss)
        check_preference_files(self.data, self.loss.train_impl)
        optimizer = self.optimization.optimizer
        if optimizer and self.schedule.min_lr > optimizer.params.lr:
            raise KeyProblem("min_lr is above the peak learning rate; lower it", "min_lr", "optimizer")
        if self.optimization.kahan_summation and not (
            self.precision.pure_bf16 and (optimizer is None or optimizer.family == "adam")
        ):
            raise KeyProblem("it needs pure_bf16 and Adam", "kahan_summation", "optimizer")
        if self.precision.pure_bf16 and self.layout.zero_optimization.offloads:
            raise KeyProblem("DeepSpeed offloads only an fp32 optimizer; keep one", "pure_bf16", "zero_optimization")
        if self.layout.expert_size > 1 and self.kernels.compile and self.layout.checkpoint_selectively:
            raise KeyProblem(
                "a compiled selective checkpoint cannot hold the experts' all-to-all; drop one of these",
                *("expert_parallel_size", "compile", "checkpoint_selectively"),
            )
        if self.has_model:
            for sublayer in self.model.sublayers:
                check_keys([sublayer.config])
            self.adaptation.check_fits(self.model)
            for key, advice in OLDER_EXPERT_KEYS.items() if self.model.expert_counts else ():
                if self.is_set(key) and self._settings[key].value:
                    raise KeyProblem(f"it is a key of the experts of GPT-NeoX's older releases. {advice}", key)
            if (wanted := score_size(self.loss.train_impl)) not in (0, self.model.score_head_size):
                raise KeyProblem(f"that objective's head has {wanted} outputs", "score_head_size", "train_impl")
            if self.model.mtp_heads and self.loss.train_impl != LANGUAGE_MODEL:
                raise KeyProblem("only the next-token loss trains those heads; set it to 0", "mtp_heads", "train_impl")
            if self.model.reinitialize and not self.checkpoint.finetune:
                raise KeyProblem("it concerns a base model, so it needs finetune: true", "reinitialize")
            if (self.batch.seq_length or 0) > self.model.max_position_embeddings:
                raise KeyProblem("a sample is longer than the model allows", "seq_length", "max_position_embeddings")
            scaling = self._settings.get("apply_query_key_layer_scaling")
            if scaling and scaling.value and self.model.pos_emb == "alibi":
                raise KeyProblem(
                    "in GPT-NeoX this multiplies ALiBi's bias by the layer's number, which is not supported. "
                    "Removing the key gives plain ALiBi, which is another model",
                    "apply_query_key_layer_scaling",
                )
        for key in filter(self.is_set, MIRRORS):
            self._check_mirror(key)

    def _check_mirror(self, key: str) -> None:
        real, default = MIRRORS[key]
        if real.startswith("optimizer.") and self.optimization.optimizer is None:
            return  # nothing is trained
        value: Any = self.resolved()
        for part in real.split("."):
            value = value.get(part)
        given = self._settings[key].value
        if (given.lower() if isinstance(given, str) else given) not in (value, default):
            raise KeyProblem(
                f"GPT-NeoX ignores this key and reads {real}, which is {'not set' if value is None else value}. "
                f"Remove it to train as GPT-NeoX would. To change the run to this value, set {real} instead",
                key,
            )


@contextmanager
def _explaining(settings: Mapping[str, Setting]) -> Iterator[None]:
    try:
        yield
    except KeyProblem as problem:
        raise ConfigError(messages.about_keys(problem.keys, str(problem), settings)) from None


def _is_unsupported_objective(name: str) -> bool:
    return name == "reinforce" and name not in objective_names()


def _key_problems(settings: Mapping[str, Setting]) -> list[str]:
    """An unsupported feature is refused once, by all of its keys."""
    ours = setting_keys()
    unknown: list[str] = []
    refused: dict[str, list[str]] = {}
    for key, setting in settings.items():
        if key == "train_impl" and _is_unsupported_objective(str(setting.value).lower()):
            refused.setdefault(str(ONLINE_LEARNING.refusal(setting.value)), []).append(key)
        if key in ours or key in HINTS or key in MIRRORS:
            continue
        if (unsupported := unsupported_feature(key)) is None:
            unknown.append(messages.about_keys([key], messages.unknown_key(key, {*known_keys(), "extends"}), settings))
        elif refusal := unsupported.refusal(setting.value):
            refused.setdefault(refusal, []).append(key)
    return unknown + [messages.about_keys(keys, refusal, settings) for refusal, keys in refused.items()]
