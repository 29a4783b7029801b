"""One work-item for each query: for a CPU that decodes a token, and where no other kernel fits."""

import math

from attrs import frozen

from clsched import ctype
from clsched.extent import typical
from clsched.ops.attending.problem import Attending
from clsched.site import Site


@frozen
class Direct:
    def lower(self, problem: Attending, site: Site) -> None:
        code = site.code()
        launch = code.launch_items(
            "attention/direct",
            problem.batches * problem.queries,
            typical(problem.keys) * problem.depth,
            grid=code.unravel("item", (problem.batches, problem.queries)),
            lanes=math.gcd(site.device.vector_width, problem.depth, problem.width),
            vector=lambda width: ctype.value_type(problem.dtype, width),
            **problem.context(code),
        )
        site.emit(launch)
