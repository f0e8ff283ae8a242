package upstream

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// KV is clientv3's way of writing requests, on Own. It does not retry.
func (u *Upstream) KV() clientv3.KV {
	return clientv3.NewKVFromKVClient(pb.NewKVClient(u.Own()), nil)
}
