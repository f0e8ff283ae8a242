package api

import (
	"bytes"
	"context"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
)

const (
	// outcomeWait bounds the wait for etcd's answer to an audited write whose caller has gone. It is
	// longer than etcd's own timeout, by default.
	outcomeWait = 10 * time.Second
	// deletesWait bounds the wait of a revoke or an unlock for the deletes that it has raced.
	deletesWait = 2 * time.Second
)

// forwardAudited sees a write through, even if its caller gives up, as etcd would go on with it.
func (h *Handler) forwardAudited(op *operation) error {
	ctx, cancel := context.WithCancel(context.WithoutCancel(op.call.Context()))
	defer cancel()
	defer contain.OnDone(op.call.Context(), func() { contain.After(outcomeWait, cancel) })()

	r := op.record
	var keepReply filter
	switch op.message.(type) {
	case *pb.TxnRequest, *pb.DeleteRangeRequest:
		end := h.cluster.Deletes.Begin()
		defer end(0)
		keepReply = func(msg []byte) ([]byte, error) {
			reply := op.method.response.New().Interface()
			err := proto.Unmarshal(msg, reply)
			if r.describe(op.message, reply); r.unnamed || len(r.deleted.keys) > 0 {
				end(op.revision)
			}
			return msg, err
		}
	case *pb.LeaseGrantRequest:
		keepReply = editing(new(pb.LeaseGrantResponse), func(resp *pb.LeaseGrantResponse) error { r.granted = resp.ID; return nil })
	}
	return h.forwardWithin(ctx, op, keepReply.then(h.filterFor(op)))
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
			r.describe(chosen(branch[i]), chosen(result))
		}
		return
	}
	t, ok := touchOf(req)
	if ok {
		r.name(t)
	}
	if result, _ := reply.(*pb.DeleteRangeResponse); result.GetDeleted() > 0 && len(t.end) == 0 {
		r.deleted.add(t.key)
	} else if result.GetDeleted() > 0 {
		r.unnamed = true
	}
}

// findDeleted gives the record the keys that a write has deleted and no message names: those of a
// range or a lease, or that of an unlock. The mirror has them in the write's revision.
func (h *Handler) findDeleted(op *operation) {
	r := op.record
	revoke, revokes := op.message.(*pb.LeaseRevokeRequest)
	unlocked, unlocks := releasedKey(op.message)
	if !r.unnamed && (!revokes && !unlocks || op.revision <= r.floor) {
		return
	}
	// The client may have gone, and the entry is still wanted.
	store, err := h.cluster.Mirror.Latest(context.Background())
	var page mirror.Page
	if err == nil {
		err = store.ReadPage(&page, op.revision, op.revision+1)
	}
	if r.incomplete = err != nil || len(page.Changes) == 0; r.incomplete {
		return
	}
	// A mirror of one prefix has only a part of the revision.
	for t := range touches(op.message) {
		r.incomplete = r.incomplete || t.action == deletesKey && len(t.end) > 0 && !store.Covers(t.key, t.end)
	}
	r.incomplete = r.incomplete || revokes && store.Prefix() != ""
	changes := page.Changes[:min(len(page.Changes), maxAuditKeys+1)]
	switch {
	case revokes && !endsLease(store, changes, revoke.ID):
	case unlocks && (len(changes) > 1 || !bytes.Equal(changes[0].Key, unlocked)):
	case !r.unnamed && h.madeByADelete(op.revision):
	default:
		for _, change := range page.Changes {
			if change.Deleted && r.deleted.add(change.Key) {
				r.keys.add(change.Key)
			}
		}
	}
}

func (h *Handler) madeByADelete(rev int64) bool {
	ctx, cancel := context.WithTimeout(context.Background(), deletesWait)
	defer cancel()
	return h.cluster.Deletes.Made(ctx, rev)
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
