"""The `coreml` section of a recipe."""

from weightship.recipe.fields import PathText, Settings


class CoreML(Settings):
    source: PathText | None = None
    convert: bool = False

    def input_paths(self) -> tuple[str, ...]:
        """The files and folders that this section reads. A change to any means a new run."""
        return (self.source,) if self.source else ()

    def assurances(self) -> tuple[str, ...]:
        """Names the optional checks that this section asks for."""
        return ()
