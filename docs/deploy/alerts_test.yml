# Run with: promtool test rules alerts_test.yml
#
# Most cases have an instance "bad", and others that come close to the rule without meeting it. Each shows a time at
# which the alert is silent, and one at which it fires for "bad" alone. Samples are a minute apart unless it says so.
rule_files: [alerts.yml]
evaluation_interval: 30s

tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="a", job="caddy-etcd"}', values: 1x5 stale}
    alert_rule_test:
      - {alertname: CaddyEtcdNotScraped, eval_time: 10m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertname="CaddyEtcdNotScraped", alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{job="caddy-etcd"}', value: 1}]

  # One missed scrape, or another job, is not an outage.
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad", job="caddy-etcd"}', values: 1 1 0x5}
      - {series: 'up{instance="good", job="caddy-etcd"}', values: 1 1 1 0 1x3}
      - {series: 'up{instance="good", job="other"}', values: 0x7}
    alert_rule_test:
      - {alertname: CaddyEtcdDown, eval_time: 2m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdDown", alertstate="firing"})
        eval_time: 3m
        exp_samples: &only-bad [{labels: '{instance="bad"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{instance="bad", job="caddy-etcd"}', values: 1 2 3 4x40}
      - {series: 'process_start_time_seconds{instance="good", job="caddy-etcd"}', values: 1 2 3x40}
    alert_rule_test:
      - {alertname: CaddyEtcdRestarting, eval_time: 35m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdRestarting", alertstate="firing"})
        eval_time: 5m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_config_last_reload_successful{instance="bad", job="caddy-etcd"}', values: 1 0x10}
      - {series: 'caddy_config_last_reload_successful{instance="good", job="caddy-etcd"}', values: 1 0 0 1x8}
    alert_rule_test:
      - {alertname: CaddyEtcdReloadFailed, eval_time: 5m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdReloadFailed", alertstate="firing"})
        eval_time: 6m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'process_open_fds{instance="bad", job="caddy-etcd"}', values: 810x10}
      - {series: 'process_open_fds{instance="good", job="caddy-etcd"}', values: 790x10}
      - {series: 'process_max_fds{instance="bad", job="caddy-etcd"}', values: 1000x10}
      - {series: 'process_max_fds{instance="good", job="caddy-etcd"}', values: 1000x10}
    alert_rule_test:
      - {alertname: CaddyEtcdOpenFilesNearLimit, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdOpenFilesNearLimit", alertstate="firing"})
        eval_time: 5m
        exp_samples: *only-bad

  # Memory that Go has given back does not count.
  - interval: 1m
    input_series:
      - {series: 'go_memstats_sys_bytes{instance="bad", job="caddy-etcd"}', values: 990x15}
      - {series: 'go_memstats_sys_bytes{instance="good", job="caddy-etcd"}', values: 990x15}
      - {series: 'go_memstats_heap_released_bytes{instance="bad", job="caddy-etcd"}', values: 80x15}
      - {series: 'go_memstats_heap_released_bytes{instance="good", job="caddy-etcd"}', values: 100x15}
      - {series: 'go_gc_gomemlimit_bytes{instance="bad", job="caddy-etcd"}', values: 1000x15}
      - {series: 'go_gc_gomemlimit_bytes{instance="good", job="caddy-etcd"}', values: 1000x15}
    alert_rule_test:
      - {alertname: CaddyEtcdMemoryNearLimit, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdMemoryNearLimit", alertstate="firing"})
        eval_time: 10m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_ready{instance="bad"}', values: 1 1 0x5}
      - {series: 'caddy_etcd_ready{instance="good"}', values: 1 1 1 0 1x3}
    alert_rule_test:
      - {alertname: CaddyEtcdNotReady, eval_time: 2m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdNotReady", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_lag_seconds{instance="bad"}', values: 0 4x5}
      - {series: 'caddy_etcd_lag_seconds{instance="good"}', values: 0 2x5}
    alert_rule_test:
      - {alertname: CaddyEtcdLagNearLimit, eval_time: 1m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdLagNearLimit", alertstate="firing"})
        eval_time: 2m
        exp_samples: *only-bad

  # Neither a lag that is young nor one that shrinks counts.
  - interval: 30s
    input_series:
      - {series: 'caddy_etcd_lag_revisions{instance="bad"}', values: 0+500x20}
      - {series: 'caddy_etcd_lag_revisions{instance="good"}', values: 0+5x20}
      - {series: 'caddy_etcd_lag_seconds{instance="bad"}', values: 2x20}
      - {series: 'caddy_etcd_lag_seconds{instance="good"}', values: 0.1x20}
      - {series: 'caddy_etcd_lag_revisions{instance="recovering"}', values: 20000-500x20}
      - {series: 'caddy_etcd_lag_seconds{instance="recovering"}', values: 2x20}
    alert_rule_test:
      - {alertname: CaddyEtcdLagGrowing, eval_time: 1m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdLagGrowing", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  # A restart resets the counter, and is no difference.
  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_mirror_differences_total{instance="bad"}', values: 0 0 1x40}
      - {series: 'caddy_etcd_mirror_differences_total{instance="good"}', values: 1 1 0x40}
    alert_rule_test:
      - {alertname: CaddyEtcdMirrorDiffered, eval_time: 35m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdMirrorDiffered", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_reseeds_total{instance="bad"}', values: 0 0 1x20}
      - {series: 'caddy_etcd_reseeds_total{instance="good"}', values: 3x22}
    alert_rule_test:
      - {alertname: CaddyEtcdMirrorReseeded, eval_time: 20m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdMirrorReseeded", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_watches{instance="bad"}', values: 16100000x10}
      - {series: 'caddy_etcd_watches{instance="good"}', values: 15900000x10}
    alert_rule_test:
      - {alertname: CaddyEtcdWatchesNearLimit, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdWatchesNearLimit", alertstate="firing"})
        eval_time: 5m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_streams{instance="bad"}', values: 810000x10}
      - {series: 'caddy_etcd_streams{instance="good"}', values: 790000x10}
    alert_rule_test:
      - {alertname: CaddyEtcdStreamsNearLimit, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdStreamsNearLimit", alertstate="firing"})
        eval_time: 5m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_watch_cancels_total{instance="bad", reason="limit"}', values: 0 0 1x20}
      - {series: 'caddy_etcd_watch_cancels_total{instance="good", reason="limit"}', values: 7x22}
      - {series: 'caddy_etcd_watch_cancels_total{instance="good", reason="client"}', values: 0+100x22}
    alert_rule_test:
      - {alertname: CaddyEtcdWatchesRefused, eval_time: 15m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdWatchesRefused", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  # A storm of resuming watches passes.
  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_watches_catching_up{instance="bad"}', values: 1x15}
      - {series: 'caddy_etcd_watches_catching_up{instance="good"}', values: 200000x4 0x10}
    alert_rule_test:
      - {alertname: CaddyEtcdWatchesStuck, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdWatchesStuck", alertstate="firing"})
        eval_time: 10m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_watch_cancels_total{instance="bad", reason="history_lost"}', values: 0 0 50x20}
      - {series: 'caddy_etcd_watch_cancels_total{instance="good", reason="history_lost"}', values: 7x22}
      - {series: 'caddy_etcd_watch_cancels_total{instance="good", reason="compacted"}', values: 0+100x22}
    alert_rule_test:
      - {alertname: CaddyEtcdWatchHistoryLost, eval_time: 20m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdWatchHistoryLost", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_write_to_event_seconds_bucket{instance="bad", le="0.5"}', values: 0+95x20}
      - {series: 'caddy_etcd_write_to_event_seconds_bucket{instance="bad", le="1"}', values: 0+100x20}
      - {series: 'caddy_etcd_write_to_event_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'caddy_etcd_write_to_event_seconds_bucket{instance="good", le="0.5"}', values: 0+100x20}
      - {series: 'caddy_etcd_write_to_event_seconds_bucket{instance="good", le="1"}', values: 0+100x20}
      - {series: 'caddy_etcd_write_to_event_seconds_bucket{instance="good", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: CaddyEtcdEventsSlow, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdEventsSlow", alertstate="firing"})
        eval_time: 12m
        exp_samples: *only-bad

  # One burst does not count, and nor does a small share.
  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_rpcs_total{instance="bad", method="KV/Put", code="Unavailable"}', values: 0+20x20}
      - {series: 'caddy_etcd_rpcs_total{instance="good", method="KV/Put", code="Unavailable"}', values: 0+5x20}
      - {series: 'caddy_etcd_rpcs_total{instance="bad", method="KV/Range", code="OK"}', values: 0+1000x20}
      - {series: 'caddy_etcd_rpcs_total{instance="good", method="KV/Range", code="OK"}', values: 0+1000x20}
      - series: 'caddy_etcd_rpcs_total{instance="failover", method="KV/Put", code="Unavailable"}'
        values: 0 0 0 900x17
    alert_rule_test:
      - {alertname: CaddyEtcdCallsUnavailable, eval_time: 6m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdCallsUnavailable", alertstate="firing"})
        eval_time: 8m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="bad", method="KV/Put", le="0.5"}', values: 0+95x20}
      - {series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="bad", method="KV/Put", le="1"}', values: 0+100x20}
      - {series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="bad", method="KV/Put", le="+Inf"}', values: 0+100x20}
      - {series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="good", method="KV/Put", le="0.5"}', values: 0+100x20}
      - {series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="good", method="KV/Put", le="1"}', values: 0+100x20}
      - series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="good", method="KV/Put", le="+Inf"}'
        values: 0+100x20
      - series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="good", method="Auth/Authenticate", le="1"}'
        values: 0x20
      - series: 'caddy_etcd_rpc_duration_seconds_bucket{instance="good", method="Auth/Authenticate", le="+Inf"}'
        values: 0+1x20
    alert_rule_test:
      - {alertname: CaddyEtcdCallsSlow, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdCallsSlow", alertstate="firing"})
        eval_time: 12m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_refusals_total{instance="bad", reason="calls"}', values: 0+10x40}
      - {series: 'caddy_etcd_refusals_total{instance="good", reason="calls"}', values: 0+10x10 100x30}
    alert_rule_test:
      - {alertname: CaddyEtcdClientsRefused, eval_time: 29m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdClientsRefused", alertstate="firing"})
        eval_time: 32m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_lease_backlog{instance="bad"}', values: 3x10}
      - {series: 'caddy_etcd_lease_backlog{instance="good"}', values: 5000 2000 0x8}
    alert_rule_test:
      - {alertname: CaddyEtcdLeaseBacklog, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdLeaseBacklog", alertstate="firing"})
        eval_time: 5m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - series: 'caddy_etcd_discovery_requests_total{instance="bad", operation="mint", outcome="unavailable"}'
        values: 0+1x20
      - series: 'caddy_etcd_discovery_requests_total{instance="good", operation="mint", outcome="unavailable"}'
        values: 0 1x19
      - series: 'caddy_etcd_discovery_requests_total{instance="good", operation="wait", outcome="ended"}'
        values: 0+9x20
    alert_rule_test:
      - {alertname: CaddyEtcdDiscoveryFailing, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdDiscoveryFailing", alertstate="firing"})
        eval_time: 12m
        exp_samples: *only-bad

  # A storm that passes does not count.
  - interval: 30s
    input_series:
      - {series: 'caddy_etcd_connections_dropped_total{instance="bad", reason="max_handshakes"}', values: 0+10x30}
      - {series: 'caddy_etcd_connections_dropped_total{instance="good", reason="max_handshakes"}', values: 0 9000x29}
      - {series: 'caddy_etcd_connections_dropped_total{instance="good", reason="stalled"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: CaddyEtcdConnectionsRefused, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdConnectionsRefused", alertstate="firing"})
        eval_time: 7m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_connections_dropped_total{instance="bad", reason="stalled"}', values: 0+70x25}
      - {series: 'caddy_etcd_connections_dropped_total{instance="good", reason="stalled"}', values: 0+50x25}
    alert_rule_test:
      - {alertname: CaddyEtcdPeersDropped, eval_time: 14m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdPeersDropped", alertstate="firing"})
        eval_time: 22m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_unread_request_bytes{instance="bad"}', values: 220000000x10}
      - {series: 'caddy_etcd_unread_request_bytes{instance="good"}', values: 210000000x10}
    alert_rule_test:
      - {alertname: CaddyEtcdRequestsUnread, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdRequestsUnread", alertstate="firing"})
        eval_time: 5m
        exp_samples: *only-bad

  # An election passes, and etcd's own job has its own alerts.
  - interval: 1m
    input_series:
      - {series: 'etcd_server_has_leader{instance="bad", job="caddy-etcd"}', values: 1 1 0x5}
      - {series: 'etcd_server_has_leader{instance="good", job="caddy-etcd"}', values: 1 1 1 0 1x3}
      - {series: 'etcd_server_has_leader{instance="good", job="etcd"}', values: 0x7}
    alert_rule_test:
      - {alertname: CaddyEtcdMemberHasNoLeader, eval_time: 2m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdMemberHasNoLeader", alertstate="firing"})
        eval_time: 3m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="bad", job="caddy-etcd"}', values: 810x15}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{instance="good", job="caddy-etcd"}', values: 790x15}
      - {series: 'etcd_server_quota_backend_bytes{instance="bad", job="caddy-etcd"}', values: 1000x15}
      - {series: 'etcd_server_quota_backend_bytes{instance="good", job="caddy-etcd"}', values: 1000x15}
    alert_rule_test:
      - {alertname: CaddyEtcdMemberNearQuota, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdMemberNearQuota", alertstate="firing"})
        eval_time: 10m
        exp_samples: *only-bad

  # A node that never voted has lost nothing.
  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_role{instance="bad", role="voter"}', values: 1 0x10}
      - {series: 'caddy_etcd_role{instance="good", role="voter"}', values: 0x11}
    alert_rule_test:
      - {alertname: CaddyEtcdVoterLost, eval_time: 5m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdVoterLost", alertstate="firing"})
        eval_time: 6m
        exp_samples: *only-bad

  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_role{instance="bad", role="learner"}', values: 1x20}
      - {series: 'caddy_etcd_role{instance="good", role="learner"}', values: 1x5 0x15}
    alert_rule_test:
      - {alertname: CaddyEtcdLearnerStuck, eval_time: 14m, exp_alerts: []}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="CaddyEtcdLearnerStuck", alertstate="firing"})
        eval_time: 15m
        exp_samples: *only-bad

  # A whole alert, as it reaches whoever is on call.
  - interval: 1m
    input_series:
      - {series: 'caddy_etcd_lag_seconds{instance="proxy-1:2381", cluster="default"}', values: 90x5}
    alert_rule_test:
      - alertname: CaddyEtcdLagNearLimit
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "proxy-1:2381", cluster: default}
            exp_annotations:
              summary: The mirror of default on proxy-1:2381 is 1m 30s old.
              description: >-
                Watches are late, and past max_lag the proxy is not ready. Check that etcd answers, with
                `caddy etcd status`, and then the proxy's CPU and disk.
