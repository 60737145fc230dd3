from types import ModuleType

from megatron_patches.patching.hook_set import HookSet


def module(name, text, **names):
    made = ModuleType(name)
    vars(made).update(names)
    exec(text, vars(made))
    return made


def hooked_library():
    library = module("library", "def step(number): return number\ndef loop(): return step(1)")
    hooks, seen = HookSet(), []

    def hook(function, signature, args, kwargs):
        bound = signature.bind(*args, **kwargs)
        seen.append(dict(bound.arguments))
        return function(*bound.args, **bound.kwargs)

    for name in ("step", "loop"):
        hooks.add(name, [library], hook)
    return library, hooks, seen


def test_a_patch_around_a_hook_is_hooked_once_and_by_the_original_names():
    library, hooks, seen = hooked_library()
    hooks.apply()
    inner = library.step
    library.step = lambda *args: inner(*args) + 10
    hooks.apply()
    hooks.apply()
    assert library.loop() == 11 and seen == [{}, {"number": 1}]


def test_a_patch_gets_its_arguments_as_they_were_given():
    library, hooks, _ = hooked_library()
    library.step = lambda *args, **kwargs: (args, kwargs)
    hooks.apply()
    assert library.step(number=1) == ((), {"number": 1})
    assert library.step(1, extra=2) == ((1,), {"extra": 2})


def test_a_replaced_loop_reaches_the_hook_by_the_name_that_it_imported():
    library, hooks, seen = hooked_library()
    library.loop = module("adaptor", "def loop(): return step(2)", step=library.step).loop
    hooks.apply()
    assert library.loop() == 2 and seen == [{}, {"number": 2}]
