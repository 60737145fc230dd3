"""Lets Megatron-Bridge be imported where its packages for GPUs are not. Import it first.

A small GPT uses none of them, so each is replaced by names that do nothing, for as long as Bridge's
imports last.
"""

import importlib
import importlib.abc
import importlib.machinery
import logging
import sys
import types

PACKAGES = (
    *("transformer_engine", "modelopt", "nvidia_resiliency_ext", "megatron.energon"),
    *("webdataset", "diffusers", "datasets", "torchvision"),
)


def placeholder(_, name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Placeholder(name, (), {})


class Placeholder(type):
    __getattr__ = placeholder

    def __call__(cls, *_, **__):
        return None


class Package(types.ModuleType):
    __getattr__ = placeholder


class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if any(name == package or name.startswith(f"{package}.") for package in PACKAGES):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Package(spec.name)

    def exec_module(self, module):
        pass


def import_bridge():
    # These two look for the packages once, and must not find them.
    importlib.import_module("megatron.training")
    importlib.import_module("transformers")
    engine = importlib.import_module("megatron.core.extensions.transformer_engine")
    engine.TEDotProductAttention = placeholder(None, "Attention")
    logging.getLogger("megatron.bridge.utils.import_utils").disabled = True
    sys.modules.pop("transformer_engine", None)
    sys.meta_path.append(importer := Importer())
    for name in ("data.megatron_mimo", "training.gpt_step", "training.pretrain"):
        importlib.import_module(f"megatron.bridge.{name}")
    sys.meta_path.remove(importer)
    for name, module in list(sys.modules.items()):
        if type(module) is Package:
            del sys.modules[name]
    sys.modules["transformer_engine"] = None


import_bridge()
