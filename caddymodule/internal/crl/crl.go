// Package crl keeps up with a file of revoked certificates.
//
// As in etcd, the file is the operator's word: its signature and dates are not checked, and a
// serial number in it is refused whoever issued the certificate.
package crl

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io/fs"
	"os"
	"sync"
)

// A File is read again whenever it has changed.
type File struct {
	path   string
	report func(error)

	mu sync.Mutex
	// info describes the file as it was last read, and is nil if it was not there. Either
	// revoked or fault is what came of that.
	info    fs.FileInfo
	revoked map[string]bool
	fault   error
}

// Open reads the file. report is told when it can no longer be read.
func Open(path string, report func(error)) (*File, error) {
	f := &File{path: path, report: report}
	f.info, _ = os.Stat(path)
	f.revoked, f.fault = read(path)
	return f, f.fault
}

// Check returns nil only if the file can be read, and does not list cert.
func (f *File) Check(cert *x509.Certificate) error {
	info, _ := os.Stat(f.path)
	f.mu.Lock()
	defer f.mu.Unlock()
	// A change of permissions can mend the file, and does not show in its time.
	if worked := f.fault == nil; !worked || !unchanged(f.info, info) {
		f.info = info
		if f.revoked, f.fault = read(f.path); worked && f.fault != nil {
			f.report(f.fault)
		}
	}
	if serial := cert.SerialNumber.Text(16); f.revoked[serial] {
		return fmt.Errorf("the certificate with the serial number %s is revoked", serial)
	}
	return f.fault
}

func unchanged(before, now fs.FileInfo) bool {
	return before != nil && now != nil && os.SameFile(before, now) && before.ModTime().Equal(now.ModTime()) && before.Size() == now.Size()
}

func read(path string) (map[string]bool, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("the revocation list: %w", err)
	}
	var lists [][]byte
	for block, rest := pem.Decode(content); block != nil; block, rest = pem.Decode(rest) {
		lists = append(lists, block.Bytes)
	}
	// Decode passes over a block that is damaged.
	if len(lists) != bytes.Count(content, []byte("-----BEGIN")) {
		return nil, fmt.Errorf("%s has a PEM block that is damaged or cut short", path)
	}
	if lists == nil {
		lists = [][]byte{content}
	}
	revoked := map[string]bool{}
	for _, der := range lists {
		// ParseRevocationList refuses version 1, which is what "openssl ca -gencrl" writes by default.
		list, err := x509.ParseDERCRL(der) //nolint:staticcheck
		if err != nil {
			return nil, fmt.Errorf("%s does not hold revocation lists, in PEM or DER: %w", path, err)
		}
		for _, cert := range list.TBSCertList.RevokedCertificates {
			revoked[cert.SerialNumber.Text(16)] = true
		}
	}
	return revoked, nil
}
