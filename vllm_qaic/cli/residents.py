"""`plan` and `compile` for the file of `vllm-qaic serve`."""

import argparse
import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_qaic.cli.output import Report, table
from vllm_qaic.errors import ConfigError, explain
from vllm_qaic.tools.residents.division import Share

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

    from vllm_qaic.tools.proxy.catalogue import Catalogue

_FILE = "models.yaml"


def is_file_of_models(model: str) -> bool:
    """Whether MODEL names such a file, and no model."""
    return Path(model).suffix.lower() in (".yaml", ".yml", ".json") and not Path(model).is_dir()


def describe_shares(shares: Mapping[str, Share]) -> str:
    """A table of each model's chips, cores and memory."""
    rows = [
        (alias, ", ".join(map(str, own.chips)), str(own.cores), f"{own.size / 2**30:.2f} GiB")
        for alias, own in shares.items()
    ]
    return table([("Model", "Chips", "Cores a chip", "Memory a chip"), *rows])


def plan_file(args: argparse.Namespace) -> Report:
    """Report how the cards would be divided, or what would make the models fit."""
    from vllm_qaic.tools.residents.placing import NoRoomError, place

    catalogue, engines = _read(args)
    cards = args.cards_per_host or 1
    data: dict[str, Any] = {"card": args.card, "cards": cards, "resident": catalogue.resident}
    try:
        shares = place(engines, catalogue.resident, args.card, cards)
    except NoRoomError as error:
        return Report(
            data | {"fits": False, "models": {}, "problem": str(error)}, str(error), False
        )
    data |= {"fits": True, "models": _as_data(shares), "problem": None}
    others = ", ".join(alias for alias in shares if alias not in catalogue.resident)
    text = f"They fit {cards} {args.card} card(s).\n\n{describe_shares(shares)}"
    return Report(data, text + f"\n\nOne of these is loaded at a time: {others}." * bool(others))


def compile_file(args: argparse.Namespace, folder: Path, output: Path) -> Report:
    """Make `folder`, with a folder for each model and the file that serves them."""
    from vllm_qaic.tools.proxy.documents import as_yaml
    from vllm_qaic.tools.residents.placing import place, variables
    from vllm_qaic.tools.shipping import ship

    catalogue, engines = _read(args)
    resident = catalogue.resident
    shares = place(engines, resident, args.card, args.cards_per_host or 1) if resident else {}
    folder.mkdir()
    models = {}
    for number, (alias, engine) in enumerate(engines.items()):
        is_plain = alias.replace("-", "_").isidentifier()
        home = folder / (alias if is_plain else str(number))
        engine.tensor_parallel_size = engine.tensor_parallel_size or 1
        try:
            with variables(shares[alias].environ if shares else {}):
                ship(engine, args.card, home)
        except Exception as error:  # vLLM refuses bad input with errors of any type.
            raise ConfigError(f"{alias}: {explain(error)}") from None
        models[alias] = _served_from(home, catalogue.settings[alias])
    top = {"default_model": catalogue.default, "resident": [*resident], "models": models}
    (folder / _FILE).write_text(as_yaml(top), "utf-8")
    text = f"To serve them: vllm-qaic serve {shlex.quote(str(output / _FILE))}"
    has_chips = any(share.chips for share in shares.values())
    text = f"{describe_shares(shares)}\n\n{text}" if has_chips else text
    return Report({"file": output / _FILE, "models": _as_data(shares)}, text)


def _served_from(home: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A model's settings, without those that name the files which it was made from."""
    from vllm_qaic.frontend.shipped import SOURCES

    dropped = (*SOURCES, "speculative_config", "spec_method", "spec_model", "spec_tokens")
    kept = {key: value for key, value in settings.items() if key.partition(".")[0] not in dropped}
    template = kept.get("chat_template")
    if isinstance(template, str) and os.path.isfile(template):
        shutil.copyfile(template, home / "served.jinja")
        kept["chat_template"] = f"{home.name}/served.jinja"
    return kept | {"model": home.name}


def _read(args: argparse.Namespace) -> tuple["Catalogue", dict[str, "EngineArgs"]]:
    from vllm_qaic.tools.proxy.catalogue import read_catalogue

    catalogue = read_catalogue(Path(args.model))
    from vllm_qaic.tools.proxy.arguments import engine_to_place

    engines = {}
    for alias, arguments in catalogue.with_flags(args.engine_flags).items():
        try:
            engines[alias] = engine_to_place(arguments)
        except Exception as error:  # As above.
            raise ConfigError(f"{alias}: {explain(error)}") from None
    return catalogue, engines


def _as_data(shares: Mapping[str, Share]) -> dict[str, Any]:
    return {
        alias: {"chips": own.chips, "cores": own.cores, "bytes_per_chip": own.size}
        for alias, own in shares.items()
    }
