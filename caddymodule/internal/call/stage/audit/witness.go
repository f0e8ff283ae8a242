package audit

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// A Store has the mirror's history.
type Store interface {
	ReadPage(into *mirror.Page, from, to int64) error
	Previous([]mirror.Change) ([][]byte, error)
	Covers(key, end []byte) bool
}

// A Mirror is the proxy's copy of the keyspace.
type Mirror[S Store] interface {
	// Floor is the highest revision in any reply so far, and Latest waits a moment for that.
	Floor() int64
	Latest(context.Context) (S, error)
}

// Witness is the second of the two stages.
type Witness[S Store] struct{ Mirror Mirror[S] }

// Concerns takes the methods that have one request.
func (Witness[S]) Concerns(m *call.Method) bool { return m.Shape != call.Duplex }

// Handle gives the record what the reply says.
func (s Witness[S]) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	r, logged := ctx.Value(recordKey{}).(*record)
	if !logged {
		return next(ctx, c)
	}
	if c.Writes {
		return s.write(ctx, c, r, next)
	}
	reply, err := next(ctx, c)
	if err != nil {
		return nil, err
	}
	return reply.Each(func(each *call.Reply) error {
		r.revision = max(r.revision, each.Revision)
		return nil
	})
}

func (s Witness[S]) write(ctx context.Context, c *call.Call, r *record, next call.Handler) (*call.Reply, error) {
	if unlock, ok := asDelete(c.Message); ok {
		return unlock.send(c, func() (*call.Reply, error) { return s.write(ctx, c, r, next) })
	}
	c.Room.Expect(call.DecodeCopies)
	floor := s.Mirror.Floor()
	reply, err := next(ctx, c)
	if err != nil {
		return nil, err
	}
	r.revision = reply.Revision

	switch req := c.Message.(type) {
	case *pb.TxnRequest, *pb.DeleteRangeRequest:
		result := c.Method.Response.New().Interface()
		err = reply.Decode(result)
		r.describe(req, result)
		if r.unnamed {
			s.findRanges(r, req)
		}
	case *pb.LeaseGrantRequest:
		var granted pb.LeaseGrantResponse
		err = reply.Decode(&granted)
		r.granted = granted.ID
	case *pb.LeaseRevokeRequest:
		// A revision that was known before the call is not the call's own.
		if r.revision > floor {
			s.findRevoked(r, req.ID)
		}
	}
	return reply, err
}

// describe notes the steps of a delete or a transaction that have run.
func (r *record) describe(req, reply proto.Message) {
	r.described = true
	if txn, ok := req.(*pb.TxnRequest); ok {
		done, _ := reply.(*pb.TxnResponse)
		branch := txn.Failure
		if done.GetSucceeded() {
			branch = txn.Success
		}
		for i, result := range done.GetResponses()[:min(len(branch), len(done.GetResponses()))] {
			r.describe(call.Step(branch[i]), call.Step(result))
		}
		return
	}
	r.nameAll(req)
	del, _ := req.(*pb.DeleteRangeRequest)
	if result, _ := reply.(*pb.DeleteRangeResponse); result.GetDeleted() > 0 && len(del.RangeEnd) == 0 {
		r.deleted.add(del.Key)
	} else if result.GetDeleted() > 0 {
		r.unnamed = true
	}
}

// changesOf returns what the mirror has of a record's revision.
func (s Witness[S]) changesOf(r *record) (store S, _ []mirror.Change) {
	// The client may have gone, and the entry is still wanted.
	store, err := s.Mirror.Latest(context.Background())
	var page mirror.Page
	if err != nil || store.ReadPage(&page, r.revision, r.revision+1) != nil {
		return store, nil
	}
	return store, page.Changes
}

// findRanges gives the record the keys that a request has deleted from ranges.
func (s Witness[S]) findRanges(r *record, req proto.Message) {
	store, changes := s.changesOf(r)
	if len(changes) == 0 {
		r.incomplete = true
		return
	}
	r.addDeleted(changes)
	for t := range call.Touches(req) {
		// A mirror of one prefix has only a part of the revision.
		if t.Action == call.Deletes && len(t.End()) > 0 && !store.Covers(t.Key(), t.End()) {
			r.incomplete = true
		}
	}
}

// findRevoked gives the record the keys that went with a lease. etcd does not say whether a revoke
// has deleted any. If it has not, its reply has the revision of the write before it, which may be
// somebody else's delete of those very keys.
func (s Witness[S]) findRevoked(r *record, lease int64) {
	store, changes := s.changesOf(r)
	r.incomplete = len(changes) == 0 || !store.Covers(keyspace.Prefix(""))
	if len(changes) > 0 && endsLease(store, changes[:min(len(changes), entryKeys)], lease) {
		r.unsure = true
		r.addDeleted(changes)
	}
}

// endsLease reports whether changes only delete keys of a lease.
func endsLease(store Store, changes []mirror.Change, lease int64) bool {
	rows, err := store.Previous(changes)
	if err != nil || slices.ContainsFunc(changes, func(c mirror.Change) bool { return !c.Deleted }) {
		return false
	}
	return !slices.ContainsFunc(rows, func(row []byte) bool {
		var before mvccpb.KeyValue
		return proto.Unmarshal(row, &before) != nil || before.Lease != lease
	})
}

func (r *record) addDeleted(changes []mirror.Change) {
	for _, change := range changes {
		if change.Deleted {
			text := cutKey(change.Key)
			r.deleted.addDistinct(text)
			r.keys.addDistinct(text)
		}
	}
}

// A deletion is what etcd's Unlock or Resign does. Their replies do not say whether they have deleted
// anything, and the deletion's does, so that is sent in their place.
type deletion struct {
	path    string
	request proto.Message
}

func asDelete(req proto.Message) (_ deletion, ok bool) {
	switch r := req.(type) {
	case *v3lockpb.UnlockRequest:
		return deletion{pb.KV_DeleteRange_FullMethodName, &pb.DeleteRangeRequest{Key: r.Key}}, true
	case *v3electionpb.ResignRequest:
		key := r.Leader.GetKey()
		stillOwn := &pb.Compare{Key: key, Target: pb.Compare_CREATE, TargetUnion: &pb.Compare_CreateRevision{CreateRevision: r.Leader.GetRev()}}
		del := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: key}}}
		// Without a leader, etcd has an error of its own to give.
		return deletion{pb.KV_Txn_FullMethodName, &pb.TxnRequest{Compare: []*pb.Compare{stillOwn}, Success: []*pb.RequestOp{del}}}, r.Leader != nil
	}
	return deletion{}, false
}

// send turns the call into the deletion while handle runs, and the outcome back into the call's.
func (d deletion) send(c *call.Call, handle func() (*call.Reply, error)) (*call.Reply, error) {
	method, message := c.Method, c.Message
	defer func() { c.Method, c.Message = method, message }()
	standIn, _ := call.Lookup(d.path)
	renamed := *standIn
	renamed.Name = method.Name
	c.Method, c.Message = &renamed, d.request
	c.Changed()

	reply, err := handle()
	if err != nil {
		return nil, call.AsOfLockService(err)
	}
	// Both replies are a header alone, in the field where every reply has it.
	var header v3lockpb.UnlockResponse
	return reply, reply.Edit(&header, func() error {
		header.ProtoReflect().SetUnknown(nil)
		return nil
	})
}
