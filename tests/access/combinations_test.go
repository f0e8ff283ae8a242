package access

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// This file has what the two tests of random combinations of a handler's options share. One
// compares each reply with etcd's, and the other has callers that race and give up.

var seed = flag.Uint64("seed", 1, "seed of the tests of random combinations of options")

// A combination is the options of one site.
type combination struct {
	namespace, reads, audit string
	readOnly, limited       bool
	// quota is 0 for none.
	quota int

	addr string
}

// addCombination adds a site with random options. It may get the namespace, and then the quota.
func addCombination(t *testing.T, rng *rand.Rand, options *rig.ProxyOptions, namespace string, quota int) combination {
	c := combination{
		reads: pick(rng, []string{"upstream", "mirror"}), audit: pick(rng, []string{"", "writes", "writes", "all"}),
		readOnly: rng.IntN(7) == 0, limited: rng.IntN(3) == 0,
	}
	if rng.IntN(4) > 0 {
		c.namespace, c.quota = namespace, pick(rng, []int{0, quota, quota})
	}
	c.addr = options.AddSite(t, c.handler())
	return c
}

func (c combination) handler() string {
	lines := []string{"reads " + c.reads}
	add := func(on bool, line string) {
		if on {
			lines = append(lines, line)
		}
	}
	add(c.namespace != "", "namespace "+c.namespace)
	add(c.readOnly, "read_only")
	add(c.quota > 0, fmt.Sprint("quota ", c.quota))
	add(c.limited, "limit {\ncalls 90\nwrites 40\n}")
	add(c.audit != "", "audit "+c.audit)
	return strings.Join(lines, "\n")
}

func (c combination) String() string { return strings.Join(strings.Fields(c.handler()), " ") }

// A refusal is the option that has kept a call from etcd.
type refusal string

const (
	notRefused refusal = ""
	byReadOnly refusal = "read_only"
	byLimit    refusal = "limit"
	byQuota    refusal = "quota"
)

// refusalOf takes an error for a refusal only if the site has the option that gives it.
func (c combination) refusalOf(err error) refusal {
	st := status.Convert(err)
	switch {
	case c.readOnly && st.Code() == codes.PermissionDenied && strings.Contains(st.Message(), "read_only"):
		return byReadOnly
	case c.limited && st.Err() != nil && st.Err().Error() == rpctypes.ErrGRPCRequestTooManyRequests.Error():
		return byLimit
	case c.quota > 0 && st.Err() != nil && st.Err().Error() == rpctypes.ErrGRPCNoSpace.Error():
		return byQuota
	}
	return notRefused
}

// methodFor returns the first method that takes req.
func methodFor(req proto.Message) protoreflect.MethodDescriptor {
	all := everyMethod()
	return all[slices.IndexFunc(all, func(m protoreflect.MethodDescriptor) bool { return m.Input() == req.ProtoReflect().Descriptor() })]
}

// shortName is a method as the audit log names it.
func shortName(m protoreflect.MethodDescriptor) string {
	return fmt.Sprintf("%s/%s", m.Parent().Name(), m.Name())
}

// stepsOf returns the requests in both branches of a transaction, or else req itself.
func stepsOf(req proto.Message) (steps []proto.Message) {
	txn, ok := req.(*pb.TxnRequest)
	if !ok {
		return []proto.Message{req}
	}
	for _, op := range slices.Concat(txn.Success, txn.Failure) {
		m := op.ProtoReflect()
		steps = append(steps, stepsOf(m.Get(m.WhichOneof(m.Descriptor().Oneofs().Get(0))).Message().Interface())...)
	}
	return steps
}

// couldWrite reports whether a request could change keys, or make or end a lease.
func couldWrite(req proto.Message) bool {
	return slices.ContainsFunc(stepsOf(req), func(step proto.Message) bool {
		switch step.(type) {
		case *pb.RangeRequest, *pb.LeaseTimeToLiveRequest, *pb.LeaseLeasesRequest, *pb.LeaseKeepAliveRequest:
			return false
		}
		return true
	})
}

// historyAfter returns every event after a revision. It makes one more, to know where they end.
func historyAfter(t *testing.T, c *clientv3.Client, revision int64) (events []*clientv3.Event) {
	t.Helper()
	end := rig.Put(t, c, "end", "")
	watcher := clientv3.NewWatcher(c)
	defer watcher.Close()
	for resp := range watcher.Watch(rig.Bounded(t), "", clientv3.WithPrefix(), clientv3.WithRev(revision+1)) {
		require.NoError(t, resp.Err())
		for _, e := range resp.Events {
			if e.Kv.ModRevision == end {
				return events
			}
			events = append(events, e)
		}
	}
	require.Fail(t, "the watch has ended")
	return nil
}

// requireWithinQuota replays the events of a namespace that began with no keys.
func (c combination) requireWithinQuota(t *testing.T, events []*clientv3.Event) {
	t.Helper()
	sizes, total := map[string]int{}, 0
	for i, e := range events {
		key, size := string(e.Kv.Key), 0
		if e.Type == clientv3.EventTypePut {
			size = len(key) + len(e.Kv.Value)
		}
		total += size - sizes[key]
		sizes[key] = size
		endsRevision := i == len(events)-1 || events[i+1].Kv.ModRevision != e.Kv.ModRevision
		if c.quota > 0 && endsRevision && total > c.quota {
			require.Fail(t, "the quota was passed", "%v: %d bytes, after %s", c, total, summary(events[max(0, i-8):i+1]))
		}
	}
}

func summary(events []*clientv3.Event) (text string) {
	for _, e := range events {
		text += fmt.Sprintf("\n%d %s %q (%d bytes)", e.Kv.ModRevision, e.Type, e.Kv.Key, len(e.Kv.Value))
	}
	return text
}
