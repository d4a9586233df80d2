"""The CI services. Each can register a runner, take it out of service, and remove it."""

from runner_agent.runners.pools import Pool
from runner_agent.runners.services.azure import Azure
from runner_agent.runners.services.base import Service
from runner_agent.runners.services.github import GitHub
from runner_agent.runners.services.gitlab import GitLab


def service_for(pool: Pool) -> Service:
    kinds: dict[str, type[Service]] = {"azure": Azure, "github": GitHub, "gitlab": GitLab}
    return kinds[pool.service_name](pool)
