package call

import (
	"iter"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// An Action is what a request does to a key.
type Action uint8

// The actions. Those up to Deletes name a key or a range, and the next three the name of a lock or
// an election, under which etcd keeps a key for each contender.
const (
	Compares Action = iota
	Gets
	Puts
	Deletes
	// Contends adds the caller's key, and Observes reads the first.
	Contends
	Observes
	// Names only repeats the name, beside the caller's key.
	Names
	// UsesLease has no key.
	UsesLease
)

// A Touch is one thing that a request names. It points into the request, so that a stage can
// change that. Those of its pointers that the request has no field for are nil.
type Touch struct {
	Action          Action
	key, end, value *[]byte
	Lease           *int64
}

// Key is as on the wire.
func (t Touch) Key() []byte { return deref(t.key) }

// End is that of a range, as on the wire.
func (t Touch) End() []byte { return deref(t.end) }

// Value is what is to be stored, and reports false if nothing is, or if the key keeps its value.
func (t Touch) Value() (_ []byte, stores bool) {
	return deref(t.value), t.value != nil || t.Action == Contends
}

// Reads reports whether the caller gets to see the keys.
func (t Touch) Reads() bool { return t.Action == Gets || t.Action == Observes }

// Writes reports whether the keys may change.
func (t Touch) Writes() bool { return t.Action == Puts || t.Action == Deletes || t.Action == Contends }

func deref(field *[]byte) []byte {
	if field == nil {
		return nil
	}
	return *field
}

// moveInto turns the keys that a client gave into those that are stored.
func (t Touch) moveInto(ns keyspace.Namespace) {
	switch {
	case t.Action == UsesLease:
	case t.Action > Deletes: // Unlike a key, a name may be empty.
		*t.key = append([]byte(ns), *t.key...)
	case t.end != nil:
		*t.key, *t.end = ns.Range(*t.key, *t.end)
	default:
		*t.key = ns.Key(*t.key)
	}
}

// Touches yields all that a request names, in both branches of a transaction. req may be nil.
func Touches(req proto.Message) iter.Seq[Touch] {
	return func(yield func(Touch) bool) { walk(req, yield) }
}

// walk is the one place that knows where requests have their keys and leases.
func walk(req proto.Message, yield func(Touch) bool) bool {
	switch r := req.(type) {
	case *pb.RangeRequest:
		return yield(Touch{Action: Gets, key: &r.Key, end: &r.RangeEnd})
	case *pb.DeleteRangeRequest:
		return yield(Touch{Action: Deletes, key: &r.Key, end: &r.RangeEnd})
	case *pb.PutRequest:
		if r.IgnoreValue {
			return yield(Touch{Action: Puts, key: &r.Key, Lease: &r.Lease})
		}
		return yield(Touch{Action: Puts, key: &r.Key, value: &r.Value, Lease: &r.Lease})
	case *pb.TxnRequest:
		return walkTxn(r, yield)
	case *pb.LeaseRevokeRequest:
		return yield(Touch{Action: UsesLease, Lease: &r.ID})
	case *pb.LeaseTimeToLiveRequest:
		return yield(Touch{Action: UsesLease, Lease: &r.ID})
	case *v3lockpb.LockRequest:
		return yield(Touch{Action: Contends, key: &r.Name, Lease: &r.Lease})
	case *v3lockpb.UnlockRequest:
		return yield(Touch{Action: Deletes, key: &r.Key})
	case *v3electionpb.CampaignRequest:
		return yield(Touch{Action: Contends, key: &r.Name, value: &r.Value, Lease: &r.Lease})
	case *v3electionpb.LeaderRequest:
		return yield(Touch{Action: Observes, key: &r.Name})
	case *v3electionpb.ProclaimRequest:
		return walkLeader(r.Leader, Touch{Action: Puts, value: &r.Value}, yield)
	case *v3electionpb.ResignRequest:
		return walkLeader(r.Leader, Touch{Action: Deletes}, yield)
	}
	return true
}

func walkTxn(txn *pb.TxnRequest, yield func(Touch) bool) bool {
	for _, c := range txn.Compare {
		if !yield(Touch{Action: Compares, key: &c.Key, end: &c.RangeEnd}) {
			return false
		}
	}
	for _, branch := range [][]*pb.RequestOp{txn.Success, txn.Failure} {
		for _, op := range branch {
			if !walk(Step(op), yield) {
				return false
			}
		}
	}
	return true
}

func walkLeader(leader *v3electionpb.LeaderKey, t Touch, yield func(Touch) bool) bool {
	if leader == nil {
		return true
	}
	t.key, t.Lease = &leader.Key, &leader.Lease
	return yield(t) && yield(Touch{Action: Names, key: &leader.Name})
}

// Step returns the one message in a transaction's RequestOp or ResponseOp, or nil.
func Step(op proto.Message) proto.Message {
	m := op.ProtoReflect()
	if field := m.WhichOneof(m.Descriptor().Oneofs().Get(0)); field != nil {
		return m.Get(field).Message().Interface()
	}
	return nil
}
