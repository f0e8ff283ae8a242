package standby

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	planKey      = "/_etcd/standby/plan"
	hostedPrefix = "/_etcd/standby/hosted/"
	callTimeout  = 3 * time.Second
)

// A fleet is nodes that found each other under a token of size 3.
type fleet struct {
	setup
	service         *rig.Discovery
	token           string
	nodes           []*node
	voters, proxies []*node
}

func startFleet(t *testing.T, count int, s setup) *fleet {
	t.Helper()
	f := &fleet{setup: s, service: rig.StartDiscovery(t, rig.DiscoveryOptions{})}
	f.token = f.service.Mint(3)
	f.cluster += fmt.Sprintf("\ndiscover %s http://%s", f.token, f.service.Addr)
	for i := range count {
		f.nodes = append(f.nodes, startNode(t, fmt.Sprint("n", i), f.setup))
	}
	eventually(t, "three hosted voters", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
		defer cancel()
		marks, err := f.nodes[0].client.Get(ctx, hostedPrefix, clientv3.WithPrefix())
		return err == nil && marks.Count == 3
	})
	for _, n := range f.nodes {
		if n.WaitReady(); n.role() == "voter" {
			f.voters = append(f.voters, n)
		} else {
			f.proxies = append(f.proxies, n)
		}
	}
	require.Len(t, f.voters, 3)
	return f
}

// leader needs the members to be without TLS.
func (f *fleet) leader(t *testing.T) (leader *node) {
	t.Helper()
	eventually(t, "a leader", func() bool {
		return slices.ContainsFunc(f.voters, func(n *node) bool {
			ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
			defer cancel()
			status, err := n.client.Status(ctx, n.clientAddr)
			leader = n
			return err == nil && status.Leader == status.Header.MemberId
		})
	})
	return leader
}

func endpoints(members ...*rig.Etcd) setup {
	s := setup{cluster: "endpoints"}
	for _, m := range members {
		s.cluster += " " + m.Addr
	}
	return s
}

func (s setup) replacingAfter(period string) setup {
	s.standby += "\nreplace_after " + period
	return s
}

// retry makes a call until it succeeds, as it may meet an election.
func retry[T any](t *testing.T, what string, call func(context.Context) (T, error)) (result T) {
	t.Helper()
	eventually(t, what, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), callTimeout)
		defer cancel()
		var err error
		result, err = call(ctx)
		return err == nil
	})
	return result
}

// putEventually is a put that may meet an election.
func putEventually(t *testing.T, client *clientv3.Client, key, value string) (revision int64) {
	t.Helper()
	return retry(t, "a put of "+key, func(ctx context.Context) (*clientv3.PutResponse, error) {
		return client.Put(ctx, key, value)
	}).Header.Revision
}

// get returns "" for a key that is not there.
func get(t *testing.T, client *clientv3.Client, key string) string {
	t.Helper()
	resp := retry(t, "a get of "+key, func(ctx context.Context) (*clientv3.GetResponse, error) { return client.Get(ctx, key) })
	if len(resp.Kvs) == 0 {
		return ""
	}
	return string(resp.Kvs[0].Value)
}

// members returns IDs by name. A learner's name ends in " (learner)".
func members(t *testing.T, client *clientv3.Client) map[string]uint64 {
	t.Helper()
	ids := map[string]uint64{}
	for _, m := range retry(t, "the member list", func(ctx context.Context) (*clientv3.MemberListResponse, error) {
		return client.MemberList(ctx)
	}).Members {
		if m.IsLearner {
			m.Name += " (learner)"
		}
		ids[m.Name] = m.ID
	}
	return ids
}

// awaitVoters waits until these are all the members, and no change is under way.
func awaitVoters(t *testing.T, client *clientv3.Client, voters ...string) {
	t.Helper()
	voters = slices.Sorted(slices.Values(voters))
	eventually(t, fmt.Sprint("the members to be ", voters), func() bool {
		return slices.Equal(slices.Sorted(maps.Keys(members(t, client))), voters) && get(t, client, planKey) == ""
	})
}

// requireNoPlanEver reads the history, up to a key that sorts just after the plan's.
func requireNoPlanEver(t *testing.T, client *clientv3.Client) {
	t.Helper()
	putEventually(t, client, planKey+"!", "")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	first := <-client.Watch(ctx, planKey, clientv3.WithPrefix(), clientv3.WithRev(1))
	require.NotEmpty(t, first.Events, first.Err())
	require.Equal(t, planKey+"!", string(first.Events[0].Kv.Key), "a plan was written: %s", first.Events[0].Kv.Value)
}

// requireAllServe writes through each node, and reads it through the next.
func requireAllServe(t *testing.T, nodes ...*node) {
	t.Helper()
	value := time.Now().String()
	for i, n := range nodes {
		n.WaitReady()
		putEventually(t, n.client, "served/"+n.name, value)
		require.Equal(t, value, get(t, nodes[(i+1)%len(nodes)].client, "served/"+n.name))
	}
}
