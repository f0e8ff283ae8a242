package access

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// twins are two clusters that go through the same revisions. One is shared, behind the proxy. The
// other is the oracle: it is called directly, and has only what the site under test should show.
type twins struct {
	shared, oracle *clientv3.Client
	// open and neighbour are clients of the proxy: with no option, and in another namespace.
	open, neighbour *clientv3.Client
	log             rig.AuditLog
}

func TestEveryCombinationOfOptionsAnswersAsEtcdDoes(t *testing.T) {
	t.Parallel()
	const sites, calls, quota = 24, 250, 150
	rng := rand.New(rand.NewPCG(*seed, 0))
	shared, oracle := rig.StartQuickEtcd(t), rig.StartQuickEtcd(t)
	log, option := rig.NewAuditLog(t)
	options := rig.ProxyOptions{Endpoints: []string{shared.Addr}, Global: option}
	neighbour := options.AddSite(t, "namespace /neighbour/")
	var combinations []combination
	for range sites {
		combinations = append(combinations, addCombination(t, rng, &options, pick(rng, []string{"/ns/", "é"}), quota))
	}
	proxy := rig.StartProxy(t, options)
	w := twins{shared.Client(), oracle.Client(), rig.Client(t, proxy.Addr), rig.Client(t, neighbour), log}

	for i, c := range combinations {
		passed := t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Logf("-seed %d: %v", *seed, c)
			r := w.begin(t, c, rng)
			protocols := [][2]route{
				{overGRPC(rig.Conn(t, c.addr)), overGRPC(rig.Conn(t, oracle.Addr))},
				{overJSON(httpClient(t), c.addr), overJSON(httpClient(t), oracle.Addr)},
			}
			for range calls {
				req := r.randomRequest()
				method, routes := methodFor(req), protocols[rng.IntN(4)/3]
				if method.Name() == "Range" && rng.IntN(4) == 0 {
					method, routes = method.Parent().(protoreflect.ServiceDescriptor).Methods().ByName("RangeStream"), protocols[0]
				}
				r.call(routes[0], routes[1], method, req)
			}
			r.end()
		})
		require.True(t, passed, "the twins may be out of step")
	}
}

// A round is the calls through one site.
type round struct {
	twins
	combination
	t   *testing.T
	ctx context.Context
	rng *rand.Rand

	// start is the revision at which the namespace was empty, and revision is the latest.
	start, revision int64
	// foreign is the neighbour's lease, which the oracle lacks. It is 0 without a namespace.
	foreign int64
	// leases, locks and leaders are the latest that were made. They may have ended.
	leases  []int64
	locks   []string
	leaders []*v3electionpb.LeaderKey

	// logged counts the audit entries of earlier rounds, and due is those of this one.
	logged   int
	due      []rig.AuditEntry
	refusals map[refusal]int
}

// begin empties both clusters. The shared one then gets keys all around the namespace.
func (w twins) begin(t *testing.T, c combination, rng *rand.Rand) *round {
	ctx := rig.Bounded(t)
	r := &round{twins: w, combination: c, t: t, ctx: ctx, rng: rng, leases: []int64{7, 8}, logged: len(w.log.Entries()), refusals: map[refusal]int{}}
	for _, client := range []*clientv3.Client{w.shared, w.oracle} {
		rig.Put(t, client, "any", "")
		rig.Must(t)(client.Delete(ctx, "", clientv3.WithPrefix()))
		for _, id := range leasesOf(ctx, t, client) {
			rig.Must(t)(client.Revoke(ctx, id))
		}
		rig.Must(t)(pb.NewLeaseClient(client.ActiveConnection()).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: 7, TTL: 600}))
	}
	if c.namespace != "" {
		foreign := grant(t, w.neighbour)
		var around []clientv3.Op
		for _, key := range append([]string{c.namespace[:len(c.namespace)-1], clientv3.GetPrefixRangeEnd(c.namespace)}, bounds...) {
			around = append(around, clientv3.OpPut(key, secret, clientv3.WithLease(foreign)))
		}
		rig.Must(t)(w.shared.Txn(ctx).Then(around...).Commit())
		rig.Put(t, w.shared, "z", secret)
		rig.Put(t, w.oracle, "z", "")
		rig.Must(t)(w.oracle.Delete(ctx, "z"))
		r.foreign = int64(foreign)
	}
	for i, key := range []string{"a", "ab", "\xff"} {
		rig.Put(t, w.shared, c.namespace+key, bounds[i], clientv3.WithLease(clientv3.LeaseID(7*(i%2))))
		r.revision = rig.Put(t, w.oracle, key, bounds[i], clientv3.WithLease(clientv3.LeaseID(7*(i%2))))
		r.start = cmp.Or(r.start, r.revision-1)
	}
	// Through the proxy, a compaction ends once the mirror has it and all before it.
	rig.Compact(t, w.open, r.start)
	rig.Compact(t, w.oracle, r.start)
	return r
}

func leasesOf(ctx context.Context, t *testing.T, c clientv3.Lease) (ids []clientv3.LeaseID) {
	t.Helper()
	list, err := c.Leases(ctx)
	require.NoError(t, err)
	for _, lease := range list.Leases {
		ids = append(ids, lease.ID)
	}
	slices.Sort(ids)
	return ids
}

func latest[T any](all []T) []T { return all[max(0, len(all)-3):] }

func (r *round) randomRequest() proto.Message {
	leases := slices.Concat(latest(r.leases), []int64{7, cmp.Or(r.foreign, 9)})
	f := filler{
		rng: r.rng, leases: leases,
		keys:    slices.Concat(bounds, latest(r.locks), []string{"", "\xfe" + strings.Repeat("\x80", 40)}),
		numbers: []int64{1, 2, 3, r.revision - 4, r.revision, r.revision + 100},
	}
	lease, key := pick(r.rng, leases), []byte(pick(r.rng, f.keys))
	// Each lease has a lock and an election of its own, so that no call waits.
	name := fmt.Appendf(nil, "%c\xff%x", pick(r.rng, []rune("le")), uint16(lease))
	leader := &v3electionpb.LeaderKey{Key: key, Lease: lease, Rev: pick(r.rng, []int64{0, r.revision})}
	if len(r.leaders) > 0 && r.rng.IntN(3) > 0 {
		leader = proto.CloneOf(pick(r.rng, latest(r.leaders)))
		leader.Lease = pick(r.rng, []int64{leader.Lease, leader.Lease, lease})
	}
	txn := f.fill(&pb.TxnRequest{})
	for putsAfterAnOpenDelete(txn) {
		txn = f.fill(&pb.TxnRequest{})
	}
	ranges, puts := f.fill(&pb.RangeRequest{}), f.fill(&pb.PutRequest{})
	return pick(r.rng, []proto.Message{
		ranges, ranges, ranges, ranges, puts, puts, puts, txn, txn, txn, txn, f.fill(&pb.DeleteRangeRequest{}),
		&pb.PutRequest{Key: key, Value: name, Lease: lease},
		&pb.LeaseGrantRequest{ID: pick(r.rng, []int64{0, 0, 7, 8}), TTL: 600},
		f.fill(pick(r.rng, []proto.Message{&pb.LeaseRevokeRequest{}, &pb.LeaseLeasesRequest{}})),
		f.fill(pick(r.rng, []proto.Message{&pb.LeaseKeepAliveRequest{}, &pb.LeaseTimeToLiveRequest{}})),
		&v3lockpb.LockRequest{Name: name, Lease: lease},
		&v3lockpb.UnlockRequest{Key: []byte(pick(r.rng, slices.Concat(latest(r.locks), []string{string(key)})))},
		&v3electionpb.CampaignRequest{Name: name, Lease: lease, Value: key},
		pick(r.rng, []proto.Message{&v3electionpb.ProclaimRequest{Leader: leader, Value: key}, &v3electionpb.ResignRequest{Leader: leader}}),
	})
}

// putsAfterAnOpenDelete reports whether a transaction could overlap itself in a way that etcd
// overlooks only in a range with no end. A namespace gives each range one. Without a namespace, a
// put that keeps the value of a key which it has just deleted makes etcd panic.
func putsAfterAnOpenDelete(txn proto.Message) bool {
	var puts, openDelete bool
	for _, step := range stepsOf(txn) {
		switch step := step.(type) {
		case *pb.PutRequest:
			puts = true
		case *pb.DeleteRangeRequest:
			openDelete = openDelete || string(step.RangeEnd) == keyspace.Lowest
		}
	}
	return puts && openDelete
}

// call sends a request through the site and, unless that refuses it for a good reason, to the oracle.
func (r *round) call(proxied, direct route, method protoreflect.MethodDescriptor, req proto.Message) {
	about := fmt.Sprintf("%s {%v}", method.Name(), req)
	got, err := proxied(r.ctx, method, req)
	refused, before := r.refusalOf(err), r.revision
	r.refusals[refused]++
	_, renews := req.(*pb.LeaseKeepAliveRequest)
	if forbidden := r.readOnly && (couldWrite(req) || renews); refused != byLimit {
		require.Equal(r.t, forbidden, refused == byReadOnly, "%s: %v", about, err)
	}
	switch refused {
	case byLimit:
		require.False(r.t, renews || !r.readOnly && r.releases(req), "%s was limited", about)
	case byQuota:
		require.Greater(r.t, r.used()+r.mostAdded(req), r.quota, "%s fits the quota", about)
	case notRefused:
		if grant, ok := req.(*pb.LeaseGrantRequest); ok && err == nil {
			req = &pb.LeaseGrantRequest{ID: typed(r.t, got[0]).(*pb.LeaseGrantResponse).ID, TTL: grant.TTL}
		}
		want, wantErr := direct(r.ctx, method, req)
		require.Equal(r.t, essence(r.t, want, wantErr), essence(r.t, got, err), about)
		for _, reply := range want {
			r.note(typed(r.t, reply))
		}
		if _, campaigns := req.(*v3electionpb.CampaignRequest); campaigns {
			// If its key was there, it rewrites that or, on failure, deletes it. Its reply tells of neither.
			now, err := r.oracle.Get(r.ctx, "any")
			require.NoError(r.t, err)
			before, r.revision = now.Header.Revision, now.Header.Revision
		}
	}
	if r.audit == "all" || r.audit == "writes" && couldWrite(req) {
		entry := rig.AuditEntry{Method: shortName(method), Code: status.Code(err).String()}
		if r.revision > before {
			entry.Revision = r.revision
		}
		r.due = append(r.due, entry)
	}
}

// typed returns a dynamic message as its generated type.
func typed(t *testing.T, m proto.Message) proto.Message {
	t.Helper()
	kind, err := protoregistry.GlobalTypes.FindMessageByName(m.ProtoReflect().Descriptor().FullName())
	require.NoError(t, err)
	out := kind.New().Interface()
	proto.Merge(out, m)
	return out
}

// essence is a call's outcome, without what depends on the cluster, the time or the order of a map.
func essence(t *testing.T, replies []proto.Message, err error) (all []string) {
	t.Helper()
	for _, reply := range replies {
		reply = typed(t, reply)
		anonymize(reply.ProtoReflect())
		switch reply := reply.(type) {
		case *pb.LeaseTimeToLiveResponse:
			reply.TTL = min(reply.TTL, 1)
			slices.SortFunc(reply.Keys, slices.Compare)
		case *pb.LeaseLeasesResponse:
			slices.SortFunc(reply.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
		}
		all = append(all, outcome(reply, nil))
	}
	return append(all, status.Convert(err).String())
}

// note keeps what later requests can refer to.
func (r *round) note(reply proto.Message) {
	if headed, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok {
		r.revision = max(r.revision, headed.GetHeader().GetRevision())
	}
	switch reply := reply.(type) {
	case *pb.LeaseGrantResponse:
		r.leases = append(r.leases, reply.ID)
	case *v3lockpb.LockResponse:
		r.locks = append(r.locks, string(reply.Key))
	case *v3electionpb.CampaignResponse:
		r.leaders = append(r.leaders, reply.Leader)
	}
}

// releases reports whether a request ends a lease or a lock that exists.
func (r *round) releases(req proto.Message) bool {
	switch req := req.(type) {
	case *pb.LeaseRevokeRequest:
		return slices.Contains(leasesOf(r.ctx, r.t, r.oracle), clientv3.LeaseID(req.ID))
	case *v3lockpb.UnlockRequest:
		held, err := r.oracle.Get(r.ctx, string(req.Key))
		return err == nil && held.Count == 1 && strings.HasSuffix(string(req.Key), fmt.Sprintf("/%x", held.Kvs[0].Lease))
	}
	return false
}

func (r *round) used() (bytes int) {
	all, err := r.oracle.Get(r.ctx, "", clientv3.WithPrefix())
	require.NoError(r.t, err)
	for _, kv := range all.Kvs {
		bytes += len(r.namespace) + len(kv.Key) + len(kv.Value)
	}
	return bytes
}

// mostAdded is what a request would add if all of its puts ran, and made new keys.
func (r *round) mostAdded(req proto.Message) (bytes int) {
	const leaseSuffix = len("/") + 16
	for _, step := range stepsOf(req) {
		switch step := step.(type) {
		case *pb.PutRequest:
			bytes += len(r.namespace) + len(step.Key) + len(step.Value)
		case *v3lockpb.LockRequest:
			bytes += len(r.namespace) + len(step.Name) + leaseSuffix
		case *v3electionpb.CampaignRequest:
			bytes += len(r.namespace) + len(step.Name) + leaseSuffix + len(step.Value)
		case *v3electionpb.ProclaimRequest:
			bytes += len(r.namespace) + len(step.Leader.Key) + len(step.Value)
		}
	}
	return bytes
}

// end compares all that has happened in the two clusters. So nothing has changed outside the
// namespace, or for a call that was refused.
func (r *round) end() {
	t := r.t
	t.Logf("%d revisions; calls by refusal: %v", r.revision-r.start, r.refusals)
	var want, got []string
	for _, e := range historyAfter(t, r.oracle, r.start) {
		e.Kv.Key = slices.Concat([]byte(r.namespace), e.Kv.Key)
		want = append(want, e.String())
	}
	events := historyAfter(t, r.shared, r.start)
	deleted := map[int64][]string{}
	for _, e := range events {
		got = append(got, e.String())
		if e.Type == clientv3.EventTypeDelete {
			deleted[e.Kv.ModRevision] = append(deleted[e.Kv.ModRevision], keyspace.Text(e.Kv.Key).String())
		}
	}
	require.Equal(t, want, got)
	r.requireWithinQuota(t, events)
	leases := leasesOf(r.ctx, t, r.oracle)
	if r.foreign != 0 {
		leases = append(leases, clientv3.LeaseID(r.foreign))
	}
	require.ElementsMatch(t, leases, leasesOf(r.ctx, t, r.shared))

	entries := r.log.Entries()[r.logged:]
	require.Len(t, entries, len(r.due))
	for i, due := range r.due {
		entry := entries[i]
		require.Equal(t, []string{due.Method, due.Code}, []string{entry.Method, entry.Code}, "entry %d: %+v", i, entry)
		require.ElementsMatch(t, deleted[due.Revision], entry.Deleted, "entry %d: %+v", i, entry)
		if due.Revision != 0 {
			require.Equal(t, due.Revision, entry.Revision, "entry %d: %+v", i, entry)
		}
	}
}
