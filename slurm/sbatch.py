"""Resolution of sbatch options.

For each resource, the precedence is: the `sbatch` table, sfda's flags and cluster file, the SBATCH_* variables, sfda's
defaults. Slurm itself would give the variables precedence, and would reject two options for one resource.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from sfda.slurm.queue import get_clean_environment
from sfda.slurm.resources import Resources

OptionValue = str | int | bool

_CONFLICTING_OPTIONS = {  # maps a field of Resources to the sbatch options for the same resource
    "partition": ["partition"],
    "account": ["account"],
    "minutes": ["time"],
    "gpus": ["gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"],
    "cpus": ["cpus-per-task", "cpus-per-gpu"],
    "memory_gb": ["mem", "mem-per-cpu", "mem-per-gpu"],
    "requeue": ["requeue", "no-requeue"],
}
_VARIABLE_SUFFIXES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}  # irregular SBATCH_* names
TIMEOUT_SIGNAL = "B:USR2@15"  # sent before the time limit to the batch script, which has exec'd Python


@dataclass(frozen=True)
class SbatchRequest:
    options: dict[str, OptionValue]
    environment: dict[str, str]  # of sbatch, and inherited by the job

    @classmethod
    def from_resources(cls, resources: Resources, job_name: str) -> "SbatchRequest":
        user_options, environment = _resolve_false_options(resources.sbatch), get_clean_environment()
        configured: dict[str, OptionValue | None] = {
            "partition": resources.partition,
            "account": resources.account,
            "minutes": resources.minutes,
            "gpus": f"gpu:{resources.gpus}" if resources.gpus else None,
            "cpus": resources.cpus or 8,
            "memory_gb": f"{resources.memory_gb}G",
            "requeue": True,
        }
        option_names = chain(*_CONFLICTING_OPTIONS.values())
        inherited = {name: value for name in option_names if (value := environment.pop(_get_variable_name(name), ""))}
        options: dict[str, OptionValue] = {"job-name": job_name, "ntasks": 1, "signal": TIMEOUT_SIGNAL}
        for field, names in _CONFLICTING_OPTIONS.items():
            if _has_any_option(user_options, names):
                continue
            if _has_any_option(inherited, names) and field not in resources.model_fields_set:
                options |= {name: field == "requeue" or inherited[name] for name in names if name in inherited}
            elif configured_value := configured[field]:
                options[names[0]] = configured_value
        if "gres" in inherited and not _has_any_option(inherited, _CONFLICTING_OPTIONS["gpus"]):
            user_options.setdefault("gres", inherited["gres"])
        if "gres" in options and "gres" in user_options:
            user_options["gres"] = f"{options['gres']},{user_options['gres']}"
        options |= user_options
        for name in (*options, "array", "wait"):
            environment.pop(_get_variable_name(name), None)
        return cls(options, environment)

    @property
    def has_gpu(self) -> bool:
        return _has_any_option(self.options, _CONFLICTING_OPTIONS["gpus"])

    def add_dependencies(self, array_ids: set[str]) -> dict[str, OptionValue]:
        """Return `options` plus an afterany dependency. With afterok, one failed source model would block all cells."""
        conditions = [str(self.options["dependency"])] if "dependency" in self.options else []
        if array_ids:
            conditions.append("afterany:" + ":".join(sorted(array_ids)))
        return self.options | ({"dependency": ",".join(conditions)} if conditions else {})


def _resolve_false_options(table: dict[str, OptionValue]) -> dict[str, OptionValue]:
    """Drop False values, which sbatch cannot express, and translate `requeue = false` to `no-requeue`."""
    options = {name: value for name, value in table.items() if value is not False}
    return options | ({"no-requeue": True} if table.get("requeue") is False else {})


def _has_any_option(options: Mapping[str, OptionValue], names: list[str]) -> bool:
    """Return True if `options` sets any of `names`. `gres` counts only if it requests a GPU."""
    return any(name in options and (name != "gres" or "gpu" in str(options[name])) for name in names)


def _get_variable_name(option: str) -> str:
    return "SBATCH_" + _VARIABLE_SUFFIXES.get(option, option.upper().replace("-", "_"))
