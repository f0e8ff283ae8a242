package robustness

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/tests/v3/robustness/model"
	"go.etcd.io/etcd/tests/v3/robustness/traffic"
	"go.etcd.io/etcd/tests/v3/robustness/validate"
)

func TestGuaranteesHoldThroughKillsReloadsRestartsAndCompactions(t *testing.T) {
	for name, c := range map[string]struct {
		load   traffic.Traffic
		prefix string
	}{
		"etcd":                   {traffic.EtcdPutDeleteLease, ""},
		"kubernetes":             {traffic.Kubernetes, ""},
		"etcd on a prefix":       {traffic.EtcdPutDeleteLease, "k"},
		"kubernetes on a prefix": {traffic.Kubernetes, "/registry/"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := record(t, 3, c.load, c.prefix)
			r.compact()
			r.advance()
			// Every member dies once, so the leader and each proxy's member do.
			for i, member := range r.cluster.Members {
				member.Kill()
				r.advance()
				for _, p := range r.proxies {
					require.NoError(t, p.Reconfigure(p.Options))
				}
				r.cluster.Start()
				r.advance()
				// The first two keep their mirrors, and the last is killed.
				restarted := r.proxies[i%len(r.proxies)]
				if i < len(r.proxies) {
					require.Zero(t, restarted.Metric("caddy_etcd_mirror_differences_total"))
					require.NoError(t, restarted.Stop())
				}
				restarted.Restart()
				r.advance()
			}
			h := r.stop()
			h.requireValid(t)

			var events, notifications, compactions int
			for _, client := range h.reports {
				events += client.WatchEventCount()
				for _, watch := range client.Watch {
					for _, response := range watch.Responses {
						if response.IsProgressNotify {
							notifications++
						}
					}
				}
			}
			for _, request := range h.persisted {
				if request.Type == model.Compact {
					compactions++
				}
			}
			t.Logf("%d persisted requests, %d compactions, %d events, %d progress notifications", len(h.persisted), compactions, events, notifications)
			require.Greater(t, events, 10*stride)
			require.Positive(t, notifications)
			require.Positive(t, compactions)
		})
	}
}

func TestValidatorCatchesADroppedEvent(t *testing.T) {
	t.Parallel()
	r := record(t, 1, traffic.EtcdPutDeleteLease, "")
	r.advance()
	h := r.stop()
	h.requireValid(t)

	require.True(t, dropEvent(h), "no watch got three responses with events")
	result := h.validate(t)
	require.Equal(t, validate.Failure, result.Watch.Status)
	require.Contains(t, result.Watch.Message, "broke Reliable")
}

// dropEvent removes one event that has others before and after it.
func dropEvent(h history) bool {
	for _, client := range h.reports {
		for _, watch := range client.Watch {
			var full []*model.WatchResponse
			for i := range watch.Responses {
				if len(watch.Responses[i].Events) > 0 {
					full = append(full, &watch.Responses[i])
				}
			}
			if len(full) >= 3 {
				full[1].Events = slices.Delete(full[1].Events, 0, 1)
				return true
			}
		}
	}
	return false
}
