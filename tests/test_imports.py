"""No source files import each other in a cycle. `lint-imports` checks the layers of packages."""

from graphlib import TopologicalSorter

import grimp

ALLOWED = {
    # `from stoker import _native` counts as an import of the package, which installs these hooks.
    ("stoker", "stoker.compat.hooks"),
    # The public `Feature.decode_example` calls the Example parser, which builds on every feature.
    ("stoker.features.base", "stoker.features.records.single"),
}


def test_files_have_no_import_cycle():
    graph = grimp.build_graph("stoker", cache_dir=None)
    imports = {
        module: {
            imported
            for imported in graph.find_modules_directly_imported_by(module)
            if (module, imported) not in ALLOWED
        }
        for module in graph.modules
    }
    # The sorter raises an error that lists the files of a cycle, if there is one.
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
