"""From a source to a published cache: survey, plan, work, publish. Also status and upkeep."""
