# Teaches Argo CD the health of Millrace's resources:
#   kubectl -n argocd patch configmap argocd-cm --patch-file deploy/gitops/argocd-health.yaml
data:
  resource.customizations.health.millrace.dev_StreamCluster: &health |
    local status = obj.status or {}
    if status.observedGeneration == obj.metadata.generation then
      local health = {Ready = "Healthy", Reconciling = "Progressing", Stalled = "Degraded"}
      for _, condition in ipairs(status.conditions or {}) do
        if condition.status == "True" and condition.reason == "Paused" then
          return {status = "Suspended", message = condition.message}
        elseif condition.status == "True" and health[condition.type] then
          return {status = health[condition.type], message = condition.message}
        end
      end
    end
    return {status = "Progressing", message = "Waiting for the operator to see this spec."}
  resource.customizations.health.millrace.dev_StreamMirror: *health
  resource.customizations.health.millrace.dev_StreamTopic: *health
  resource.customizations.health.millrace.dev_StreamUser: *health
  resource.customizations.health.millrace.dev_StreamConnect: *health
  resource.customizations.health.millrace.dev_StreamConnector: *health
