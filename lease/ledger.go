package lease

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// OwnerPrefix and a lease's ID in 16 hex digits make its owner key. The key is
// not attached to the lease, as etcd would then ask every renewer for the right
// to write it.
const OwnerPrefix = "/_etcd/leases/"

const ownerFormat = 1

// ownerValue is the stored format. Its owner is for people to read: what fences
// is the key's revision, so a release can take over a value that it cannot parse.
type ownerValue struct {
	Format  int    `json:"format"`
	Owner   string `json:"owner"`
	Expired bool   `json:"expired,omitempty"`
}

func ownerKey(id int64) string { return fmt.Sprintf("%s%016x", OwnerPrefix, uint64(id)) }

func expired(kv *mvccpb.KeyValue) bool {
	var v ownerValue
	return json.Unmarshal(kv.Value, &v) == nil && v.Expired
}

// An etcdLedger is the ledger on a real cluster, with the proxy's own credential.
type etcdLedger struct {
	up     *upstream.Upstream
	mirror Mirror
	owner  string
}

func (l etcdLedger) leases() pb.LeaseClient { return pb.NewLeaseClient(l.up.Own()) }

func (l etcdLedger) reachable() bool { return l.up.Fault() == nil }

func (l etcdLedger) read(ctx context.Context, id int64) (record, error) {
	resp, err := l.mirror.Read(ctx, &pb.RangeRequest{Key: []byte(ownerKey(id))})
	if err != nil && errors.Is(l.up.Fault(), upstream.ErrStopped) {
		return record{}, upstream.ErrStopped
	} else if err != nil {
		return record{}, needs(err, `read on --prefix ""`)
	}
	rec := record{term: resp.Header.GetRaftTerm()}
	if len(resp.Kvs) > 0 {
		rec.rev, rec.expired = resp.Kvs[0].ModRevision, expired(resp.Kvs[0])
	}
	return rec, nil
}

func (l etcdLedger) swap(ctx context.Context, id, rev int64, expired bool) (int64, error) {
	value, err := json.Marshal(ownerValue{ownerFormat, l.owner, expired})
	if err != nil {
		return 0, err
	}
	return l.change(ctx, id, rev, clientv3.OpPut(ownerKey(id), string(value)))
}

func (l etcdLedger) remove(ctx context.Context, id, rev int64) error {
	_, err := l.change(ctx, id, rev, clientv3.OpDelete(ownerKey(id)))
	return err
}

func (l etcdLedger) change(ctx context.Context, id, rev int64, op clientv3.Op) (int64, error) {
	resp, err := l.up.KV().Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(ownerKey(id)), "=", rev)).Then(op).Commit()
	if upstream.Is(err, rpctypes.ErrGRPCNoSpace) {
		return 0, errFull
	}
	if err != nil || !resp.Succeeded {
		return 0, needs(err, "readwrite on --prefix "+OwnerPrefix)
	}
	return resp.Header.Revision, nil
}

func (l etcdLedger) alive(ctx context.Context, id int64) (bool, error) {
	resp, err := l.leases().LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id})
	// A lease that is overdue has a negative time to live too, but still its TTL.
	return resp.GetGrantedTTL() > 0, err
}

func (l etcdLedger) revoke(ctx context.Context, id int64) error {
	_, err := l.leases().LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})
	if upstream.Is(err, rpctypes.ErrGRPCLeaseNotFound) {
		return nil
	}
	return needs(err, fmt.Sprintf("write on the keys of lease %016x", uint64(id)))
}

// needs turns a refusal into advice.
func needs(err error, permission string) error {
	if upstream.Denied(err) {
		return fmt.Errorf("%w: for strict leases, grant it a role with %s", upstream.ErrCredential, permission)
	}
	return err
}

// orphans lists the leases that are gone and still have a key, and those whose
// key says "expired". Their owners may have died.
func (l etcdLedger) orphans(ctx context.Context) ([]int64, error) {
	key, end := keyspace.Prefix(OwnerPrefix)
	keys, err := l.mirror.Read(ctx, &pb.RangeRequest{Key: key, RangeEnd: end})
	if err != nil || len(keys.Kvs) == 0 {
		return nil, err
	}
	list, err := l.leases().LeaseLeases(ctx, &pb.LeaseLeasesRequest{})
	if err != nil {
		return nil, err
	}
	alive := make(map[int64]bool, len(list.Leases))
	for _, lease := range list.Leases {
		alive[lease.ID] = true
	}
	var orphans []int64
	for _, kv := range keys.Kvs {
		id, err := strconv.ParseUint(strings.TrimPrefix(string(kv.Key), OwnerPrefix), 16, 64)
		if err == nil && (!alive[int64(id)] || expired(kv)) {
			orphans = append(orphans, int64(id))
		}
	}
	return orphans, nil
}
