package discovery

import (
	"context"
	"encoding/json"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// Format 1 has the token itself in its keys, where any reader of the keyspace sees it. Such a
// token is moved to its digest when it is first asked for, or else by the sweeper. One transaction
// does that, so a token is never in two places. An instance that knows only format 1 finds it gone
// from then on, and cannot give out one of its slots a second time.
const (
	plainFormat = 1
	// plainEnd follows every token, and comes before digestPrefix.
	plainEnd = registryPrefix + "g"
	scanPage = 1000
	// nestedOps leaves room within etcd's 128, which counts the longest list at each depth.
	nestedOps = 64
)

// upgradeAll moves every token of format 1. Keys that others have put beside them stay.
func (r registry) upgradeAll(ctx context.Context) error {
	for from := []byte(registryPrefix); ; {
		brief, cancel := context.WithTimeout(ctx, storeTimeout)
		page, err := r.mirror.Read(brief, &pb.RangeRequest{Key: from, RangeEnd: []byte(plainEnd), Limit: scanPage, KeysOnly: true})
		cancel()
		if err != nil {
			return err
		}
		for _, kv := range page.Kvs {
			id, rest := splitKey(kv.Key)
			if rest != metaKey || !tokenPattern.MatchString(id) {
				continue
			}
			if err := r.upgrade(ctx, id); err != nil {
				return err
			}
		}
		if !page.More {
			return nil
		}
		from = append(slices.Clone(page.Kvs[len(page.Kvs)-1].Key), 0)
	}
}

// upgrade moves one token, if it is stored in format 1.
func (r registry) upgrade(ctx context.Context, id string) error {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	key, end := keyspace.Prefix(registryPrefix + id + "/")
	for {
		old, err := r.mirror.Read(ctx, &pb.RangeRequest{Key: key, RangeEnd: end})
		if err != nil {
			return err
		}
		ops, err := moves(id, old.Kvs)
		if err != nil || len(ops) == 0 {
			return err
		}
		// A key that is gone has revision 0.
		resp, err := r.up.KV().Txn(ctx).If(
			clientv3.Compare(clientv3.ModRevision(registryPrefix+id+metaKey), ">", 0),
			clientv3.Compare(clientv3.ModRevision(string(key)), "<", old.Header.GetRevision()+1).WithPrefix(),
		).Then(ops...).Commit()
		if err != nil || resp.Succeeded {
			return err
		}
	}
}

// moves returns what puts a token's keys under its digest, or nothing unless they are of format 1.
func moves(id string, old []*mvccpb.KeyValue) ([]clientv3.Op, error) {
	t, oldRoot := &token{ID: id}, registryPrefix+id
	var stored meta
	created := map[string]int64{}
	for _, kv := range old {
		name := strings.TrimPrefix(string(kv.Key), oldRoot)
		switch {
		case name == metaKey:
			// What does not parse has no format.
			_ = json.Unmarshal(kv.Value, &stored)
		case !strings.HasPrefix(name, refusedPrefix):
			created[name] = kv.CreateRevision
		}
	}
	if stored.Format != plainFormat || created[sizeKey] == 0 {
		return nil, nil
	}
	newMeta, err := json.Marshal(meta{Format: tokenFormat, Expires: stored.Expires, Created: created})
	if err != nil {
		return nil, err
	}

	// An old backup may bring back a token that has been moved already.
	notMoved := clientv3.Compare(clientv3.CreateRevision(t.key(sizeKey)), "=", 0)
	var puts []clientv3.Op
	for _, kv := range old {
		name, value := strings.TrimPrefix(string(kv.Key), oldRoot), t.seal(string(kv.Value))
		if name == metaKey {
			value = string(newMeta)
		}
		notFreed := clientv3.Compare(clientv3.CreateRevision(string(kv.Key)), ">", 0)
		puts = append(puts, clientv3.OpTxn([]clientv3.Cmp{notMoved, notFreed}, []clientv3.Op{clientv3.OpPut(t.key(name), value)}, nil))
	}
	ops := append(erase(expiryKey(stored.Expires, id)), clientv3.OpPut(expiryKey(stored.Expires, t.digest()), ""))
	for chunk := range slices.Chunk(puts, nestedOps) {
		ops = append(ops, clientv3.OpTxn(nil, chunk, nil))
	}
	return ops, nil
}
