package access

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// contested are the keys that the callers of one site fight over.
var contested = []string{"\x00", "a", "a\x00", "b", "\xff"}

// A region is the keys under one prefix, which only one site and a direct deleter write to. A site
// without a namespace is kept there by its callers.
type region struct {
	combination
	prefix  string
	callers []*caller
}

// A caller makes one call after another through a site, from an address of its own.
type caller struct {
	*region
	t      *testing.T
	rng    *rand.Rand
	ip     string
	routes []route

	// calls counts its calls. Each value that it puts names the caller and the call.
	calls int
	// lease and held are its latest lease, and its latest lock or election.
	lease int64
	held  *v3electionpb.LeaderKey

	// refused has the names of the calls that were refused.
	refused []string
	// deletes has the revisions that it knows its deletes to have made.
	deletes []int64
	gaveUp  int
}

// Replies cannot be foretold when callers race and give up. So this test checks what must hold
// for any order, against the history that etcd itself has kept.
func TestEveryCombinationOfOptionsHoldsWhileEtcdStallsAndCallersGiveUp(t *testing.T) {
	t.Parallel()
	const sites, callersEach, stalls, quota = 12, 3, 20, 500
	rng := rand.New(rand.NewPCG(*seed, 1))
	t.Logf("-seed %d", *seed)
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	link, admin := rig.NewLink(t, etcd.Addr), etcd.Client()
	log, option := rig.NewAuditLog(t)
	options := rig.ProxyOptions{Endpoints: []string{link.Addr}, Cluster: "member_sync off", Global: option + "servers {\ntrusted_proxies static 127.0.0.1\n}"}
	regions := make([]*region, sites)
	for i := range regions {
		prefix := fmt.Sprintf("/%02d/", i)
		regions[i] = &region{combination: addCombination(t, rng, &options, prefix, quota), prefix: prefix}
	}
	start := rig.Put(t, admin, "outside", secret)
	rig.StartProxy(t, options)

	calling, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	for i, r := range regions {
		conn := rig.Conn(t, r.addr)
		for j := range callersEach {
			c := &caller{region: r, t: t, rng: rand.New(rand.NewPCG(rng.Uint64(), 0)), ip: fmt.Sprintf("10.0.%d.%d", i, j)}
			c.routes = []route{overGRPC(conn), overGRPC(conn), overJSON(httpClient(t), r.addr, "X-Forwarded-For", c.ip)}
			r.callers = append(r.callers, c)
			running.Go(func() { c.run(calling) })
		}
	}
	direct := map[int64]bool{}
	for range stalls {
		link.Cut()
		time.Sleep(time.Duration(rng.IntN(120)) * time.Millisecond)
		link.Heal()
		for began := time.Now(); time.Since(began) < 150*time.Millisecond; {
			key := pick(rng, regions).prefix + pick(rng, append([]string{"lock"}, contested...))
			resp, err := admin.Delete(ctx, key, clientv3.WithRange(key+"\xff"))
			if assert.NoError(t, err) && resp.Deleted > 0 {
				direct[resp.Header.Revision] = true
			}
		}
	}
	stop()
	running.Wait()

	events := historyAfter(t, admin, start)
	for _, r := range regions {
		var own []*clientv3.Event
		for _, e := range events {
			if bytes.HasPrefix(e.Kv.Key, []byte(r.prefix)) {
				own = append(own, e)
			}
		}
		events = slices.DeleteFunc(events, func(e *clientv3.Event) bool { return slices.Contains(own, e) })
		t.Run(strings.Trim(r.prefix, "/"), func(t *testing.T) {
			t.Logf("%v: %d events; the first caller gave up %d calls of %d", r.combination, len(own), r.callers[0].gaveUp, r.callers[0].calls)
			r.requireWithinQuota(t, own)
			r.requireOnlyServedWrites(t, own)
			if r.audit != "" {
				r.requireAudited(t, own, direct, log)
			}
			if r.quota > 0 && !r.readOnly {
				r.requireWholeQuotaFree(t, admin)
			}
		})
	}
	require.Empty(t, summary(events), "these keys are in no site's region")
}

func (c *caller) run(calling context.Context) {
	for calling.Err() == nil && !c.t.Failed() {
		c.calls++
		name := fmt.Sprintf("<%s #%d>", c.ip, c.calls)
		req := c.randomRequest(name)
		ctx, cancel := c.impatient(metadata.AppendToOutgoingContext(calling, "x-forwarded-for", c.ip))
		replies, err := pick(c.rng, c.routes)(ctx, methodFor(req), req)
		if c.refusalOf(err) != notRefused {
			c.refused = append(c.refused, name)
		} else if err != nil && ctx.Err() != nil {
			c.gaveUp++
		}
		cancel()
		for _, reply := range replies {
			c.note(typed(c.t, reply))
		}
		time.Sleep(5 * time.Millisecond)
	}
}

// impatient returns a context that soon ends: by a deadline that the proxy is told, or unannounced.
func (c *caller) impatient(ctx context.Context) (context.Context, context.CancelFunc) {
	patience := pick(c.rng, []time.Duration{2, 10, 40, 1000, 1000}) * time.Millisecond
	if c.rng.IntN(2) == 0 {
		return context.WithTimeout(ctx, patience)
	}
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(patience, cancel)
	return ctx, cancel
}

func (c *caller) randomRequest(name string) proto.Message {
	prefix := strings.TrimPrefix(c.prefix, c.namespace)
	key := func() []byte { return []byte(prefix + pick(c.rng, contested)) }
	end := func() []byte {
		if c.namespace != "" {
			return pick(c.rng, [][]byte{nil, key(), []byte(keyspace.Lowest)})
		}
		return pick(c.rng, [][]byte{nil, key()})
	}
	put := func() *pb.PutRequest {
		value := name + strings.Repeat(" ", pick(c.rng, []int{0, 100, 200}))
		return &pb.PutRequest{Key: key(), Value: []byte(value), Lease: pick(c.rng, []int64{0, 0, c.lease}), PrevKv: true}
	}
	remove := &pb.DeleteRangeRequest{Key: key(), RangeEnd: end(), PrevKv: c.rng.IntN(2) == 0}
	putting := func() []*pb.RequestOp { return []*pb.RequestOp{{Request: &pb.RequestOp_RequestPut{RequestPut: put()}}} }
	nested := &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: remove}}}}
	requests := []proto.Message{
		put(), put(), put(), remove, &pb.RangeRequest{Key: key(), RangeEnd: end(), Serializable: c.rng.IntN(2) == 0},
		&pb.TxnRequest{
			Compare: []*pb.Compare{{Key: key(), Target: pb.Compare_VERSION, TargetUnion: &pb.Compare_Version{}}},
			Success: putting(), Failure: []*pb.RequestOp{{Request: &pb.RequestOp_RequestTxn{RequestTxn: nested}}},
		},
	}
	// No two calls have the same lock, so none waits.
	lock := []byte(prefix + "lock" + name)
	switch {
	case c.lease == 0:
		requests = append(requests, &pb.LeaseGrantRequest{TTL: 600})
	case c.held == nil:
		requests = append(requests, &pb.LeaseRevokeRequest{ID: c.lease}, &v3lockpb.LockRequest{Name: lock, Lease: c.lease}, &v3electionpb.CampaignRequest{Name: lock, Lease: c.lease})
	default:
		requests = []proto.Message{&v3lockpb.UnlockRequest{Key: c.held.Key}, &v3electionpb.ResignRequest{Leader: c.held}}
		c.held = nil
	}
	req := pick(c.rng, requests)
	if _, revokes := req.(*pb.LeaseRevokeRequest); revokes {
		c.lease = 0
	}
	return req
}

// callName matches the name of a call, and has the address of its caller.
var callName = regexp.MustCompile(`<([\d.]+) #\d+>`)

func (r *region) hasCaller(ip string) bool {
	return slices.ContainsFunc(r.callers, func(c *caller) bool { return c.ip == ip })
}

func (c *caller) note(reply proto.Message) {
	text := fmt.Sprint(reply)
	assert.NotContains(c.t, text, secret)
	for _, found := range callName.FindAllStringSubmatch(text, -1) {
		assert.True(c.t, c.hasCaller(found[1]), "%v has shown %s", c.combination, text)
	}
	switch reply := reply.(type) {
	case *pb.LeaseGrantResponse:
		c.lease = reply.ID
	case *v3lockpb.LockResponse:
		c.held = &v3electionpb.LeaderKey{Key: reply.Key, Rev: reply.Header.Revision, Lease: c.lease}
	case *v3electionpb.CampaignResponse:
		c.held = reply.Leader
	case *pb.DeleteRangeResponse:
		if reply.Deleted > 0 {
			c.deletes = append(c.deletes, reply.Header.Revision)
		}
	}
}

// requireOnlyServedWrites checks that each put is of one of the region's callers, and was not refused.
func (r *region) requireOnlyServedWrites(t *testing.T, events []*clientv3.Event) {
	if r.readOnly {
		require.Empty(t, summary(events))
	}
	for _, e := range events {
		if e.Type == clientv3.EventTypePut {
			found := callName.FindStringSubmatch(string(e.Kv.Key) + string(e.Kv.Value))
			require.True(t, found != nil && r.hasCaller(found[1]), e)
			require.False(t, slices.ContainsFunc(r.callers, func(c *caller) bool { return slices.Contains(c.refused, found[0]) }), "%v was refused", e)
		}
	}
}

// requireAudited checks that each event has an entry of its author's, and that no other claims it.
func (r *region) requireAudited(t *testing.T, events []*clientv3.Event, direct map[int64]bool, log rig.AuditLog) {
	var entries []rig.AuditEntry
	logged := func(e *clientv3.Event) bool {
		key, name := keyspace.Text(e.Kv.Key).String(), callName.FindStringSubmatch(string(e.Kv.Key)+string(e.Kv.Value))
		return slices.ContainsFunc(entries, func(entry rig.AuditEntry) bool {
			// A lock's entry has its name, and no revision if its caller has left.
			locks := len(entry.Keys) > 0 && strings.HasPrefix(key, entry.Keys[0]+"/")
			if e.Type == clientv3.EventTypeDelete {
				// etcd itself deletes the key of a campaign that is given up.
				withdrawn := locks && entry.Method == "Election/Campaign" && entry.Code != "OK"
				return withdrawn || entry.Revision == e.Kv.ModRevision && slices.Contains(entry.Deleted, key)
			}
			return entry.RemoteIP == name[1] && (locks || entry.Revision == e.Kv.ModRevision && slices.Contains(entry.Keys, key))
		})
	}
	// The entry of a call that was given up comes when etcd has answered.
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		entries = slices.DeleteFunc(log.Entries(), func(entry rig.AuditEntry) bool { return !r.hasCaller(entry.RemoteIP) })
		missing := slices.DeleteFunc(slices.Clone(events), func(e *clientv3.Event) bool { return direct[e.Kv.ModRevision] || logged(e) })
		assert.Empty(t, summary(missing), "these have no entry")
	}, 15*time.Second, 50*time.Millisecond)

	deleter := map[int64]string{}
	for revision := range direct {
		deleter[revision] = "a client of etcd itself"
	}
	for _, c := range r.callers {
		for _, revision := range c.deletes {
			deleter[revision] = c.ip
		}
	}
	for _, entry := range entries {
		for _, key := range entry.Deleted {
			happened := slices.ContainsFunc(events, func(e *clientv3.Event) bool {
				return e.Type == clientv3.EventTypeDelete && e.Kv.ModRevision == entry.Revision && keyspace.Text(e.Kv.Key).String() == key
			})
			// The revision may be later than this test's history.
			require.True(t, happened || entry.Revision > events[len(events)-1].Kv.ModRevision, "%q was not deleted: %+v", key, entry)
		}
		require.Equal(t, entry.Method == "Lease/LeaseRevoke" && len(entry.Deleted) > 0, entry.Unsure && len(entry.Deleted) > 0, "%+v", entry)
		if len(entry.Deleted) == 0 || entry.Unsure {
			continue
		}
		if _, known := deleter[entry.Revision]; !known {
			deleter[entry.Revision] = entry.RemoteIP
		}
		require.Equal(t, deleter[entry.Revision], entry.RemoteIP, "the wrong deleter: %+v", entry)
	}
}

// requireWholeQuotaFree checks that no call has kept room that it does not use.
func (r *region) requireWholeQuotaFree(t *testing.T, admin *clientv3.Client) {
	ctx, client := rig.Bounded(t), rig.Client(t, r.addr)
	rig.Eventually(t, "a put of the whole quota", func() bool {
		rig.Must(t)(admin.Delete(ctx, r.prefix, clientv3.WithPrefix()))
		_, err := client.Put(ctx, "k", strings.Repeat("v", r.quota-len(r.prefix+"k")))
		return err == nil
	})
}
