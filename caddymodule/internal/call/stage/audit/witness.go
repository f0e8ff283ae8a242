package audit

import (
	"bytes"
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

// deletesWait bounds the wait of a revoke or an unlock for the deletes that it has raced.
const deletesWait = 2 * time.Second

// Witness is the second of the two stages.
type Witness struct {
	Mirror  *mirror.Mirror
	Deletes *cluster.Deletes
}

// Concerns takes the methods that have one request.
func (Witness) Concerns(m *call.Method) bool { return m.Shape != call.Duplex }

// Handle gives the record what the reply says.
func (s Witness) Handle(ctx context.Context, c *call.Call, next call.Handler) (*call.Reply, error) {
	r, logged := ctx.Value(recordKey{}).(*record)
	if !logged {
		return next(ctx, c)
	}
	counts := c.Writes && (c.Is(pb.KV_Txn_FullMethodName) || c.Is(pb.KV_DeleteRange_FullMethodName))
	end := func(int64) {}
	if counts {
		c.Room.Expect(call.DecodeCopies)
		end = s.Deletes.Begin()
		defer end(0)
	}
	floor := s.Mirror.Floor()
	reply, err := next(ctx, c)
	if err != nil || reply == nil {
		return nil, err
	}
	r.revision = reply.Revision
	if counts {
		result := c.Method.Response.New().Interface()
		err = reply.Decode(result)
		r.describe(c.Message, result)
		if r.unnamed || len(r.deleted.keys) > 0 {
			end(r.revision)
		}
	} else if c.Is(pb.Lease_LeaseGrant_FullMethodName) {
		var granted pb.LeaseGrantResponse
		err = reply.Decode(&granted)
		r.granted = granted.ID
	}
	if err != nil {
		return nil, err
	}
	s.findDeleted(c.Message, r, floor)
	return reply.Each(func(each *call.Reply) error {
		r.revision = max(r.revision, each.Revision)
		return nil
	})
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

// findDeleted gives the record the keys that a write has deleted and no message names: those of a
// range or a lease, or that of an unlock. The mirror has them in the write's revision.
func (s Witness) findDeleted(req proto.Message, r *record, floor int64) {
	revoke, revokes := req.(*pb.LeaseRevokeRequest)
	var unlocked []byte
	switch req := req.(type) {
	case *v3lockpb.UnlockRequest:
		unlocked = req.Key
	case *v3electionpb.ResignRequest:
		unlocked = req.Leader.GetKey()
	}
	unlocks := unlocked != nil
	if !r.unnamed && (!revokes && !unlocks || r.revision <= floor) {
		return
	}
	// The client may have gone, and the entry is still wanted.
	store, err := s.Mirror.Latest(context.Background())
	var page mirror.Page
	if err == nil {
		err = store.ReadPage(&page, r.revision, r.revision+1)
	}
	if r.incomplete = err != nil || len(page.Changes) == 0; r.incomplete {
		return
	}
	// A mirror of one prefix has only a part of the revision.
	for t := range call.Touches(req) {
		r.incomplete = r.incomplete || t.Action == call.Deletes && len(t.End()) > 0 && !store.Covers(t.Key(), t.End())
	}
	r.incomplete = r.incomplete || revokes && store.Prefix() != ""
	changes := page.Changes[:min(len(page.Changes), maxAuditKeys+1)]
	switch {
	case revokes && !endsLease(store, changes, revoke.ID):
	case unlocks && (len(changes) > 1 || !bytes.Equal(changes[0].Key, unlocked)):
	case !r.unnamed && s.madeByADelete(r.revision):
	default:
		for _, change := range page.Changes {
			if change.Deleted && r.deleted.add(change.Key) {
				r.keys.add(change.Key)
			}
		}
	}
}

func (s Witness) madeByADelete(rev int64) bool {
	ctx, cancel := context.WithTimeout(context.Background(), deletesWait)
	defer cancel()
	return s.Deletes.Made(ctx, rev)
}

// endsLease reports whether changes only delete keys of a lease.
func endsLease(store *mirror.Store, changes []mirror.Change, lease int64) bool {
	rows, err := store.Previous(changes)
	return err == nil && !slices.ContainsFunc(changes, func(c mirror.Change) bool { return !c.Deleted }) &&
		!slices.ContainsFunc(rows, func(row []byte) bool {
			var before mvccpb.KeyValue
			return proto.Unmarshal(row, &before) != nil || before.Lease != lease
		})
}
