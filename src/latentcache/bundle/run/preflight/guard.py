"""Runs the checks for one runner, and turns their findings into warnings or errors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from latentcache._util import text
from latentcache._util.types import Array, Json
from latentcache.bundle.run.encoding import ObservationEncoder
from latentcache.bundle.run.observations import ColumnRanges
from latentcache.bundle.run.preflight.cameras import CameraCheck, blank_finding, is_blank
from latentcache.bundle.run.preflight.finding import Finding
from latentcache.bundle.run.preflight.ranges import RangeCheck
from latentcache.errors import UsageError, warn

Arrays = Mapping[str, Array]
"""The checked observation of one environment."""

_FEWEST_REPEATS = 30
"""A camera may be slower than the control loop, so a few repeats of a frame are normal."""


class Checks:
    """A policy's checks, which all its runners share."""

    def __init__(self, encoder: ObservationEncoder, ranges: ColumnRanges, recording: Json) -> None:
        contract, reference = encoder.contract, recording.get("reference", {})
        self.cameras = CameraCheck(encoder, reference.get("cameras", {}), recording["cases"])
        self.ranges = RangeCheck(contract, ranges, reference.get("episodes", 1))
        step_hz = (contract.action_hz or 0) * contract.hold
        self.frozen_after = max(round(step_hz), _FEWEST_REPEATS)
        """How many times in a row a camera must repeat its frame to count as frozen."""


class Guard:
    """Watches one runner's observations and actions. `RunOptions` explains the arguments."""

    def __init__(self, checks: Checks, *, envs: int | None, strict: bool, warns: bool) -> None:
        self._checks, self._has_envs = checks, envs is not None
        self._strict, self._warns = strict, warns
        self.findings: list[Finding] = []
        """The first finding for each input and cause."""
        self._has_passed_preflight = False
        self._last: list[dict[str, tuple[Array, int]]] = [{} for _ in range(envs or 1)]
        """By environment and camera, the last frame and how many times it was repeated."""

    def preflight(self, observations: Sequence[Arrays], *, names_gaps: bool) -> list[Finding]:
        """Return the findings of all checks. With `names_gaps`, warn of those that lack data."""
        cameras, ranges = self._checks.cameras, self._checks.ranges
        if names_gaps and cameras.without_rows:
            warn(
                f"Preflight cannot tell whether {text.listing(cameras.without_rows)} is BGR, "
                "upside down, mirrored or swapped, since this bundle holds no rows of training. "
                "Save it again to add them. Blank cameras and columns are still checked."
            )
        return self._by_environment(
            (env, cameras.find(arrays) + ranges.find_in_columns(arrays))
            for env, arrays in enumerate(observations)
        )

    def check_observations(self, observations: Sequence[Arrays]) -> None:
        """Check a step's observations: fully in the first step, and cheaply in every step."""
        if not self._has_passed_preflight:
            self._report(self.preflight(observations, names_gaps=self._strict and self._warns))
            self._has_passed_preflight = True
        watched = ((env, self._watch(env, arrays)) for env, arrays in enumerate(observations))
        self._report(self._by_environment(watched))

    def check_chunks(self, chunks: Mapping[int, Array]) -> None:
        """Check the chunks that the policy has just predicted, by environment."""
        find = self._checks.ranges.find_in_chunk
        self._report(self._by_environment((env, find(chunk)) for env, chunk in chunks.items()))

    def reset(self, env: int) -> None:
        self._last[env].clear()

    def _watch(self, env: int, arrays: Arrays) -> list[Finding]:
        """Return the cameras that are blank or frozen."""
        findings, last = [], self._last[env]
        for camera in self._checks.cameras.cameras:
            frame = arrays[camera]
            previous, repeats = last.get(camera, (frame[:0], 0))
            if np.array_equal(frame[:1], previous[:1]) and np.array_equal(frame, previous):
                last[camera] = previous, (repeats := repeats + 1)
            else:  # The frame is copied, since a camera's driver may reuse its buffer.
                last[camera] = frame.copy(), (repeats := 0)
            if is_blank(frame):
                findings.append(blank_finding(camera, frame))
            elif repeats >= self._checks.frozen_after:
                message = (
                    f"{camera} looks frozen: it gave the same frame {repeats + 1} times in a row. "
                    "Unless it shows a simulator at rest, check that the camera still delivers."
                )
                findings.append(Finding(camera, "frozen", message))
        return findings

    def _by_environment(self, found: Iterable[tuple[int, list[Finding]]]) -> list[Finding]:
        """Join the environments' findings. If there are several, each finding names its own."""
        return [
            replace(f, env=env, message=f"Environment {env}: {f}") if self._has_envs else f
            for env, findings in found
            for f in findings
        ]

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            if all((f.input, f.cause) != (finding.input, finding.cause) for f in self.findings):
                self.findings.append(finding)
                if self._warns and not self._strict:
                    warn(f"Preflight: {finding}")
        if findings and self._strict:
            raise UsageError(
                f"No action is given, as this runner is strict:{text.bullets(map(str, findings))}"
            )
