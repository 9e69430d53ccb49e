"""A contract for import-linter, whose own patterns cannot match the start of a name."""

from importlinter import Contract, ContractCheck, fields, output


class PrivateModules(Contract):
    """A module whose name starts with _ is for its own package, and the packages below that."""

    shared = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        faults = [
            f"{importer} -> {imported}"
            for importer in sorted(graph.modules)
            for imported in graph.find_modules_directly_imported_by(importer)
            if not self._may_import(importer, imported)
        ]
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)

    def _may_import(self, importer, imported):
        owner, is_private, rest = imported.partition("._")
        if is_private and owner == "stanchion":
            return f"_{rest}".partition(".")[0] in self.shared
        return not is_private or f"{importer}.".startswith(f"{owner}.")
