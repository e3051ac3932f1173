# For teams that register everything with Prefect's own tool; `weightship deploy` is shorter.
#
#   prefect --no-prompt deploy --all --prefect-file deploy/prefect.yaml
name: weightship

# Workers have the wheel installed, and fetch no code.
build: []
push: []
pull: []

deployments:
  - name: chat
    entrypoint: weightship.flows.release.release
    # The tag and the heartbeat let weightship's automations end a run whose worker has died.
    tags: [weightship]
    concurrency_limit: 1
    work_pool:
      name: weightship
      job_variables:
        env:
          PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
          DO_NOT_TRACK: "1"
          PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
          PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"
    parameters:
      # Where the recipe's relative paths start, on the worker. ${DATA} is read there too.
      config_folder: /
      config_text: |
        checkpoint: ${DATA}/runs/chat/checkpoint-*
        output: ${DATA}/releases/{name}/{id}
        latest: ${DATA}/releases/{name}/latest
        keep: 5
    # Here the schedule belongs to the deployment; one in the recipe has no effect.
    schedules:
      - slug: nightly
        cron: 0 3 * * *
        timezone: UTC
    triggers:
      - name: "weightship: release chat when a checkpoint is saved"
        match:
          prefect.resource.id: weightship.recipe.chat
        expect: [weightship.checkpoint.saved]
        parameters:
          checkpoint: "{{ event.payload.checkpoint }}"
