# Alert rules for caddy-etcd, scraped as the job "caddy-etcd" at least every 30 s.
#
# A critical alert means that clients are failing, or may have been given wrong data. The proxy does not export its
# limits, so a rule that is marked "Default" has that option's default in it: change the two together.
groups:
  - name: caddy-etcd-process
    rules:
      - alert: CaddyEtcdNotScraped
        expr: absent(up{job="caddy-etcd"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no caddy-etcd proxy, so no other alert can fire.
          description: Check that the scrape job is named caddy-etcd, and that it has targets.

      - alert: CaddyEtcdDown
        expr: up{job="caddy-etcd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          description: Read its log. If it is running, check the route to its metrics site, and its open files.

      - alert: CaddyEtcdRestarting
        expr: changes(process_start_time_seconds{job="caddy-etcd"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in half an hour."
          description: >-
            All of its clients connect again each time. Read its log, and the kernel's for a lack of memory. To change
            the config, reload it.

      - alert: CaddyEtcdReloadFailed
        expr: caddy_config_last_reload_successful{job="caddy-etcd"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a new config, and runs on the old one."
          description: It may not survive a restart. The log has the error; correct the config, and reload.

      - alert: CaddyEtcdOpenFilesNearLimit
        expr: process_open_fds{job="caddy-etcd"} / process_max_fds{job="caddy-etcd"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its open files."
          description: At the limit it can neither accept a client nor reach etcd. Raise the limit, or add proxies.

      # Caddy sets Go's memory limit to 90% of the cgroup's, or else of the machine's memory. Resident memory would
      # mislead, as it includes the mirror's file.
      - alert: CaddyEtcdMemoryNearLimit
        expr: >-
          (go_memstats_sys_bytes{job="caddy-etcd"} - go_memstats_heap_released_bytes{job="caddy-etcd"})
          / go_gc_gomemlimit_bytes{job="caddy-etcd"} > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its memory limit."
          description: It has no room for the clients of a proxy that fails. Add memory or proxies.

  - name: caddy-etcd-mirror
    rules:
      - alert: CaddyEtcdNotReady
        expr: caddy_etcd_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready to serve the cluster {{ $labels.cluster }}."
          description: Run `caddy etcd status` there for the reason. If every proxy is affected, look at etcd first.

      # Default: max_lag 5s.
      - alert: CaddyEtcdLagNearLimit
        expr: caddy_etcd_lag_seconds > 0.6 * 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            The mirror of {{ $labels.cluster }} on {{ $labels.instance }} is {{ $value | humanizeDuration }} old.
          description: >-
            Watches are late, and past max_lag the proxy is not ready. Check that etcd answers, with
            `caddy etcd status`, and then the proxy's CPU and disk.

      # A busy mirror is always a few revisions behind, so the lag must also have lasted a second.
      - alert: CaddyEtcdLagGrowing
        expr: delta(caddy_etcd_lag_revisions[1m]) > 0 and caddy_etcd_lag_seconds > 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is falling further behind {{ $labels.cluster }}."
          description: >-
            etcd takes writes faster than the mirror applies them. Find them with `caddy etcd top`, then limit the
            writer, give the proxy more CPU, or split the keyspace with mirror_prefix.

      - alert: CaddyEtcdMirrorDiffered
        expr: increase(caddy_etcd_mirror_differences_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The mirror on {{ $labels.instance }} differed from {{ $labels.cluster }}."
          description: >-
            The proxy seeds again by itself, and its log names the key. Check its disk. If this comes again, a member
            may be at fault, so run `etcdctl endpoint hashkv --cluster`.

      - alert: CaddyEtcdMirrorReseeded
        expr: increase(caddy_etcd_reseeds_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gave up its mirror of {{ $labels.cluster }}, and seeded again."
          description: >-
            The log says why. If etcd compacted past the mirror, have etcd keep more history. If the mirror's disk
            failed, free or replace it.

  - name: caddy-etcd-watches
    rules:
      # Default: max_watches 20,000,000.
      - alert: CaddyEtcdWatchesNearLimit
        expr: caddy_etcd_watches > 0.8 * 20e6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize }} watches on {{ $labels.cluster }}."
          description: >-
            Look for a client that leaks them, with `caddy etcd clients`. Else raise max_watches, or add proxies.

      # Default: max_streams 1,000,000. Keep-alive streams count toward it too, and are not in this metric.
      - alert: CaddyEtcdStreamsNearLimit
        expr: caddy_etcd_streams > 0.8 * 1e6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value | humanize }} watch streams on {{ $labels.cluster }}."
          description: >-
            Look for a client that leaks them, with `caddy etcd clients`. Else raise max_streams, or add proxies.

      - alert: CaddyEtcdWatchesRefused
        expr: increase(caddy_etcd_watch_cancels_total{reason="limit"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused watches on {{ $labels.cluster }}, at a limit."
          description: >-
            Find who holds the most with `caddy etcd clients`. Mend that client, or raise max_watches,
            max_watches_per_stream or its own limit.

      - alert: CaddyEtcdWatchesStuck
        expr: caddy_etcd_watches_catching_up > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Watches on {{ $labels.cluster }} at {{ $labels.instance }} have been behind for ten minutes."
          description: >-
            A client has stopped reading. `caddy etcd watches` shows the revision that each watch has reached, and
            `caddy etcd disconnect` ends a client's streams.

      - alert: CaddyEtcdWatchHistoryLost
        expr: increase(caddy_etcd_watch_cancels_total{reason="history_lost"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has cancelled watches on {{ $labels.cluster }}, as their history is gone."
          description: >-
            Their clients will list again, so watch etcd's load. Unless the cluster was restored on purpose, read the
            proxy's log for the cause.

      - alert: CaddyEtcdEventsSlow
        expr: histogram_quantile(0.99, rate(caddy_etcd_write_to_event_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The slowest 1% of writes to {{ $labels.cluster }} take over {{ $value | humanizeDuration }} to reach the
            watches on {{ $labels.instance }}.
          description: >-
            If calls are slow too, look at etcd. If not, check the proxy's CPU, and look for large deletes or for a key
            with very many watches.

  - name: caddy-etcd-calls
    rules:
      - alert: CaddyEtcdCallsUnavailable
        expr: >-
          sum without (method, code) (rate(caddy_etcd_rpcs_total{code="Unavailable"}[5m]))
          / sum without (method, code) (rate(caddy_etcd_rpcs_total[5m])) > 0.01
        # Longer than the window, so that the burst of one failover does not count.
        for: 6m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the calls to {{ $labels.cluster }} at {{ $labels.instance }} end with
            Unavailable.
          description: Run `caddy etcd status` there, and check etcd's quorum and the network to its members.

      # Logins and maintenance are slow by nature, and are left out.
      - alert: CaddyEtcdCallsSlow
        expr: >-
          histogram_quantile(0.99,
          rate(caddy_etcd_rpc_duration_seconds_bucket{method=~"KV/Range|KV/Put|KV/DeleteRange|KV/Txn"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The slowest 1% of {{ $labels.method }} calls to {{ $labels.cluster }} at {{ $labels.instance }} take over
            {{ $value | humanizeDuration }}.
          description: Find the busiest clients with `caddy etcd top`, and check etcd's disks and the proxy's CPU.

      - alert: CaddyEtcdClientsRefused
        expr: rate(caddy_etcd_refusals_total[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: >-
            A client of {{ $labels.cluster }} at {{ $labels.instance }} has been refused for half an hour
            ({{ $labels.reason }}).
          description: "`caddy etcd clients` shows which. Slow it down, or raise its limit or quota."

      - alert: CaddyEtcdLeaseBacklog
        expr: caddy_etcd_lease_backlog > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has {{ $value }} overdue strict leases on {{ $labels.cluster }}."
          description: >-
            Their locks may be held too long. Check etcd's quorum. If the proxy's user may not revoke them, the log says
            what to grant.

      - alert: CaddyEtcdDiscoveryFailing
        expr: >-
          sum without (operation) (rate(caddy_etcd_discovery_requests_total{outcome=~"unavailable|limited"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Discovery on {{ $labels.instance }} keeps turning requests away as {{ $labels.outcome }}."
          description: >-
            New clusters may not form. For unavailable, run `caddy etcd status --cluster {{ $labels.cluster }}`. For
            limited, find the caller in the access log, or raise the limits of etcd_discovery.

  - name: caddy-etcd-connections
    rules:
      # A storm of clients may fill max_handshakes for a moment. They try again, so only a lasting refusal counts.
      - alert: CaddyEtcdConnectionsRefused
        expr: rate(caddy_etcd_connections_dropped_total{reason=~"max_connections|max_handshakes|open_files"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing connections, at {{ $labels.reason }}."
          description: Check that the balancer spreads clients evenly. Add proxies, or raise the limit if there is room.

      - alert: CaddyEtcdPeersDropped
        expr: rate(caddy_etcd_connections_dropped_total{reason=~"protocol|flood|stalled"}[5m]) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} closes {{ $value | humanize }} connections a second ({{ $labels.reason }})."
          description: >-
            For stalled, look for frozen clients or a lossy network. For the others, turn on Caddy's debug log, which
            says what the peers sent.

      - alert: CaddyEtcdRequestsUnread
        expr: caddy_etcd_unread_request_bytes > 0.8 * 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds {{ $value | humanize1024 }}B of requests that it has not read."
          description: >-
            At 256 MiB it stops reading the connections that hold them. Find who sends the most with `caddy etcd top`,
            and check that etcd keeps up.

  # These concern only a Caddy that hosts a member, with embedded or standby.
  - name: caddy-etcd-members
    rules:
      - alert: CaddyEtcdMemberHasNoLeader
        expr: etcd_server_has_leader{job="caddy-etcd"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The member on {{ $labels.instance }} has no leader."
          description: >-
            Run `caddy etcd status`. Bring back the voters that are down, or the network between their peer URLs.

      - alert: CaddyEtcdMemberNearQuota
        expr: >-
          etcd_mvcc_db_total_size_in_bytes{job="caddy-etcd"} / etcd_server_quota_backend_bytes{job="caddy-etcd"} > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The member on {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its quota."
          description: At the quota, the whole cluster refuses writes. Compact and defragment it, or raise the quota.

      - alert: CaddyEtcdVoterLost
        expr: caddy_etcd_role{role="voter"} == 0 and max_over_time(caddy_etcd_role{role="voter"}[1h]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} no longer votes in {{ $labels.cluster }}."
          description: >-
            Unless it was retired on purpose, its log says why. Count the voters with `caddy etcd status`, and fill a
            vacant seat with `caddy etcd promote`.

      - alert: CaddyEtcdLearnerStuck
        expr: caddy_etcd_role{role="learner"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been a learner of {{ $labels.cluster }} for 15 minutes."
          description: Its promotion is undone at 30. Check its disk, and the network from the leader to its peer URL.
