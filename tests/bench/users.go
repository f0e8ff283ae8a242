package main

import (
	"errors"
	"fmt"
	"path/filepath"
	"time"

	bolt "go.etcd.io/bbolt"
	"go.etcd.io/etcd/api/v3/authpb"
	"go.etcd.io/etcd/server/v3/storage/schema"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func userName(i int) string { return fmt.Sprint("user", i) }

// addUsers adds n users with the tenant's rights and a password at a cost of bcrypt's. It writes
// them to etcd's file, because etcd reads all of its users anew for each that it adds.
func (t *trial) addUsers(n, cost int) {
	hash, err := bcrypt.GenerateFromPassword([]byte(password), cost)
	rig.Must(t)(hash, err)
	_ = t.etcd.Stop() // etcd ends by its signal.
	db, err := bolt.Open(filepath.Join(t.etcd.DataDir, "member", "snap", "db"), 0o600, &bolt.Options{Timeout: time.Minute})
	rig.Must(t)(db, err)
	err = db.Update(func(tx *bolt.Tx) error {
		for i := range n {
			user := &authpb.User{Name: []byte(userName(i)), Password: hash, Roles: []string{"tenant"}}
			encoded, err := proto.Marshal(user)
			if err != nil {
				return err
			}
			if err := tx.Bucket(schema.AuthUsers.Name()).Put(user.Name, encoded); err != nil {
				return err
			}
		}
		return nil
	})
	rig.Must(t)(db, errors.Join(err, db.Close()))
	t.restartEtcd()
}

// restartEtcd also ends whatever etcd was busy with, and its simple tokens.
func (t *trial) restartEtcd() {
	t.etcd.Restart()
	t.etcd.WaitReady()
	t.getTokens()
}
