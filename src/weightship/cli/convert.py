"""`weightship convert` releases a speech-token model, from flags in absl's spellings."""

import re
from pathlib import Path
from typing import Any

import click

from weightship.cli.options import release_options
from weightship.cli.run import release_and_print

_SOUNDS = (
    "breathe burp chew clear_throat cough cry gasp grunt hiccup laugh moan pant scream sigh "
    "sing slurp sneeze sniff snort whistle yawn"
)
NONVERBAL_TOKENS = [f"<{sound}>" for sound in _SOUNDS.split()]
SPEECH_END = "<|speech_end|>"
_SWITCHES = "merge_lora|update_eos_token|add_missing_nonverbal_tokens"


class _AbslFlags(click.Command):
    """A command that also takes absl's spellings of a flag: `--switch=false`, and a single dash."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Rewrites absl-style flags, such as `--merge_lora=false`, for click, and parses them."""
        spelled = []
        for argument in args:
            argument = re.sub(
                rf"^-(?=(no)?({_SWITCHES}|checkpoint_path|output_path))", "--", argument
            )
            if match := re.fullmatch(rf"--({_SWITCHES})=(.*)", argument):
                is_on = click.BOOL.convert(match[2], None, ctx)
                argument = f"--{'' if is_on else 'no'}{match[1]}"
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


@click.command(cls=_AbslFlags)
@click.option("--checkpoint_path", required=True, metavar="PATH", help="The checkpoint.")
@click.option(
    "--output_path",
    metavar="PATH",
    help="The release's folder. Default: serving/<checkpoint name> beside the checkpoint.",
)
@click.option(
    "--merge_lora/--nomerge_lora",
    default=False,
    help="Merge the LoRA; by default the adapter itself is released.",
)
@click.option(
    "--update_eos_token/--noupdate_eos_token",
    default=True,
    help=f"Make {SPEECH_END} the EOS token (the default).",
)
@click.option(
    "--add_missing_nonverbal_tokens/--noadd_missing_nonverbal_tokens",
    default=False,
    help="Add <laugh>, <sigh> and the like, and pad the vocabulary to a multiple of 64.",
)
@release_options
def command(
    checkpoint_path: str,
    output_path: str | None,
    merge_lora: bool,
    update_eos_token: bool,
    add_missing_nonverbal_tokens: bool,
    **options: bool,
) -> None:
    """Release a text-to-speech checkpoint, with no recipe."""
    from weightship.recipe.loading import load_recipe
    from weightship.references import absolute

    vocab: dict[str, Any] = {"eos_token": SPEECH_END} if update_eos_token else {}
    if add_missing_nonverbal_tokens:
        vocab |= {"add_tokens": NONVERBAL_TOKENS, "pad_to_multiple": 64}
    beside = Path(absolute(checkpoint_path, Path.cwd())).parent
    recipe = {
        "name": "convert",
        "checkpoint": checkpoint_path,
        "lora": {"merge": merge_lora},
        "vocab": vocab,
        "output": output_path or str(beside / "serving" / "{checkpoint}"),
    }
    release_and_print(load_recipe(recipe), **options)
