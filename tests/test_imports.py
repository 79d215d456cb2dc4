"""The import graph of the package."""

import graphlib

import grimp


def test_no_modules_import_each_other():
    """Imports inside functions and under `TYPE_CHECKING` count too, and so do cycles through further modules."""
    graph = grimp.build_graph("mcsd_jax", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["mcsd_jax.models.layers.block"]
    # A cycle raises an error that lists its modules.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert set(order) == graph.modules
