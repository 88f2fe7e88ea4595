"""`fastlm bench`: times fastlm beside its rivals, in turns and on the same random inputs."""
