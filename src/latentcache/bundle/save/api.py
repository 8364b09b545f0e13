"""`save_bundle`: one policy that was trained on a cache."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from latentcache.bundle.check import BundleReport
from latentcache.bundle.save.describe import Description, InputGroup
from latentcache.bundle.save.writer import Options, Output, writing
from latentcache.bundle.state_diff import unwrap
from latentcache.cache import Cache
from latentcache.encoders.spec import EncoderLike
from latentcache.errors import UsageError
from latentcache.sampling.samples import Samples


def save_bundle(
    out: str | os.PathLike[str],
    policy: nn.Module,
    *,
    samples: Samples,
    inputs: Sequence[InputGroup],
    target: InputGroup,
    build: str,
    args: Mapping[str, Any] | None = None,
    call: str | None = None,
    output: Output | None = None,
    exec_n: int = 1,
    action_hz: float | None = None,
    held_out: Cache | None = None,
    files: Sequence[str | Path] = (),
    ignore: Sequence[str] = (),
    encoder: EncoderLike | Mapping[str, EncoderLike] | None = None,
    source: str | os.PathLike[str] | None = None,
    trust_code: bool = False,
) -> BundleReport:
    """Write a policy with its source, its encoders and its statistics, and prove the result.

    `build`, such as "models.py:Head", makes the policy from `args`. It is called with the
    `inputs`, fields of `samples`, and returns the `target` field's shape. For any other signature,
    `call` names a function of the policy and those inputs. `output` says whether it returns the
    target as normalised, which is the default, or in the dataset's units. The runner executes
    `exec_n` actions of each chunk. `action_hz` defaults to the recorded rate.

    The policy is scored on the episodes of `held_out`. `files` are source that no import statement
    names, and `ignore` attributes that no action depends on. `encoder` and `source` say where
    those are now, and `trust_code` runs an encoder's code that only the cache names.
    """
    if not isinstance(policy, nn.Module):
        raise UsageError(f"The policy is a {type(policy).__name__}. Give a `torch.nn.Module`.")
    options = Options(
        build=build,
        args=args or {},
        call=call,
        files=files,
        ignore=ignore,
        output=output,
        exec_n=exec_n,
        action_hz=action_hz,
        encoder=encoder,
        source=source,
        trust_code=trust_code,
    )
    with writing(out) as writer:
        description = Description(samples, inputs, target)
        writer.add_policy(
            "policy",
            unwrap(policy),
            writer.add_code(options),
            description,
            options,
            held_out=description.positions_of(held_out),
            provenance=description.provenance(),
            card={},
        )
    return writer.report
